description: A streamed Responses request that the engine fails, as it does here with the lm-format-enforcer backend.
scripts:
  - name: closes-on-a-failure
    repeat: 3
    steps:
      - api: responses
        body: {input: Say hello in JSON., max_output_tokens: 16, stream: true, text: {format: {type: json_object}}}
probes: false
