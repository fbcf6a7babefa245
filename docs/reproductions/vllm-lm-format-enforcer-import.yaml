description: A reply in JSON. vLLM with the lm-format-enforcer backend fails it with a 500.
scripts:
  - name: lm-format-enforcer-import
    repeat: 3
    steps:
      - body: {messages: [{role: user, content: Say hello.}], max_tokens: 16, response_format: {type: json_object}}
probes: false
