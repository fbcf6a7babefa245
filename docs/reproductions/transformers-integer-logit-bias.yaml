description: A logit_bias that is an integer. transformers 5.27.1 without continuous batching fails the request.
probes: false
scripts:
  - name: integer-logit-bias
    steps:
      - name: A
        body: {messages: [{role: user, content: Hi}], max_tokens: 2, logit_bias: {"24242": 100}, stream: true}
