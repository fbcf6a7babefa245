description: A streamed Responses request with a broken schema. vLLM closes the connection with no error event.
scripts:
  - name: closes-on-a-refusal
    repeat: 3
    steps:
      - api: responses
        body:
          input: Hello.
          max_output_tokens: 16
          stream: true
          text: {format: {type: json_schema, name: code, schema: {type: string, pattern: "(["}}}
probes: false
