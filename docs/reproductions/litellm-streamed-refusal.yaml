description: The upstream streams a refusal. LiteLLM 1.115.1 passes on an empty reply.
upstream: {port: 9100}
scripts:
  - steps:
      - body: {messages: [{role: user, content: Hi}], stream: true}
        upstream:
          deltas: [{refusal: "I cannot "}, {refusal: help.}]
