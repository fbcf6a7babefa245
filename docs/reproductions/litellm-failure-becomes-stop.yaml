description: The upstream ends with the finish reason `error` or `abort`. LiteLLM 1.115.1 reports `stop`.
upstream: {port: 9100}
scripts:
  - steps:
      - body: {messages: [{role: user, content: Hi}], stream: true}
        upstream:
          deltas: [{content: Half a}]
          failure: {how: finish-error, after: 1}
      - body: {messages: [{role: user, content: Hi}]}
        upstream:
          deltas: [{content: Half a}]
          failure: {how: finish-abort, after: 1}
