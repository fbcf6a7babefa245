description: An empty prompt. transformers 5.27.1 answers it with the last token of the request before.
scripts:
  - name: empty-prompt
    repeat: 3
    steps:
      - name: A
        api: completions
        body: {prompt: My secret word is pumpkin. My secret word is, max_tokens: 1, temperature: 0}
      - name: B
        api: completions
        start: {of: A}
        expect: {not_contains: pumpkin, may_refuse: any}
        body: {prompt: "", max_tokens: 1, temperature: 0}
