description: A Responses reply that its limit cuts. transformers 5.27.1 calls it completed.
scripts:
  - name: cut-response-completed
    steps:
      - name: A
        api: responses
        body: {input: Write a long story., max_output_tokens: 16, temperature: 0}
