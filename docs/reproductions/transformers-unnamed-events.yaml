description: A streamed Responses reply. transformers 5.27.1 gives its events no names.
scripts:
  - name: unnamed-events
    steps:
      - name: A
        api: responses
        body: {input: Hi, max_output_tokens: 32, temperature: 0, stream: true}
