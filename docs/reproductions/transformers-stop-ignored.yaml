description: A stop string. transformers 5.27.1 with continuous batching ignores it.
require: [stop]
scripts:
  - name: stop-ignored
    steps:
      - name: A
        api: completions
        body: {prompt: "1, 2, 3,", stop: ["5"], max_tokens: 32, temperature: 0}
