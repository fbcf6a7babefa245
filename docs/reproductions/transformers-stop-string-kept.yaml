description: A stop string. transformers 5.27.1 without continuous batching leaves it in the text.
probes: false
scripts:
  - name: stop-string-kept
    steps:
      - name: A
        api: completions
        expect: {not_contains: "5"}
        body: {prompt: "1, 2, 3,", stop: ["5"], max_tokens: 16, temperature: 0}
