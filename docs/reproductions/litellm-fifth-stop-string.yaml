description: A request has five stop strings. LiteLLM 1.115.1 forwards four.
upstream: {port: 9100}
scripts:
  - steps:
      - body: {messages: [{role: user, content: Hi}], stop: ["<0>", "<1>", "<2>", "<3>", "<4>"]}
        upstream:
          deltas: [{content: Hi}]
