description: "A streamed Responses request has an invalid schema. SGLang 1.0.1 streams a stray token and reports server_error."
scripts:
  - name: responses-refusal-as-server-error
    steps:
      - name: A
        api: responses
        expect: {may_refuse: any}
        body:
          input: "Hello"
          text: {"format": {"type": "json_schema", "name": "a", "schema": {"type": "nonsense"}}}
          max_output_tokens: 16
          stream: true
probes: false
