description: A temperature of 1e-38. transformers 5.27.1 with continuous batching and a model that samples exits.
scripts:
  - name: tiny-temperature
    steps:
      - name: A
        body: {messages: [{role: user, content: Hi}], max_tokens: 4, temperature: 1.0e-38}
