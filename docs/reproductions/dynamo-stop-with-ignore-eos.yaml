description: A request has a stop string and ignore_eos. Dynamo 1.6.1 generates past the stop string.
scripts:
  - steps:
      - body: {messages: [{role: user, content: Hi}], max_tokens: 40, stop: [e], ignore_eos: true}
