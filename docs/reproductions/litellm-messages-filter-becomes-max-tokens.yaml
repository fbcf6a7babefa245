description: "A filter cuts a reply. On Messages, LiteLLM 1.115.1 with the provider `openai` and `use_chat_completions_api: true` reports `max_tokens`."
upstream: {port: 9100}
scripts:
  - steps:
      - api: messages
        body: {messages: [{role: user, content: Hi}], max_tokens: 999}
        upstream:
          deltas: [{content: Hi}]
          finish: content_filter
