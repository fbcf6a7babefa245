description: Two choices are streamed. LiteLLM 1.115.1 sends a finish reason for only one.
upstream: {port: 9100}
scripts:
  - steps:
      - body: {messages: [{role: user, content: Hi}], stream: true, n: 2}
        upstream:
          deltas: [{content: One}, {content: Two, choice: 1}]
