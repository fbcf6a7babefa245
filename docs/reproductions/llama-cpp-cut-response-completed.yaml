description: A Responses reply that its limit cuts. llama.cpp 9222 calls it completed.
scripts:
  - name: cut-response-completed
    steps:
      - name: A
        api: responses
        body: {input: Write a long story., max_output_tokens: 16, temperature: 0}
