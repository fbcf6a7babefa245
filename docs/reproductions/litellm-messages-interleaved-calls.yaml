description: The deltas of two calls alternate. On Messages, LiteLLM 1.115.1 gives all arguments to the second call.
upstream: {port: 9100}
scripts:
  - steps:
      - api: messages
        body:
          messages: [{role: user, content: Hi}]
          tools: [{name: weather, input_schema: {type: object}}]
          max_tokens: 99
          stream: true
        upstream:
          deltas:
            - {call: 0, name: weather}
            - {call: 1, name: weather}
            - {call: 0, arguments: '{"city": "Oslo"}'}
            - {call: 1, arguments: '{"city": "Rome"}'}
          finish: tool_calls
