description: A strict tool, on SGLang 1.0.1 with --grammar-backend llguidance and a tokenizer that has no <tool_call> token. The grammar does not compile.
scripts:
  - name: llguidance-strict-tool
    steps:
      - name: A
        body:
          messages: [{role: user, content: "What time is it?"}]
          tools:
            - type: function
              function:
                name: get_time
                strict: true
                parameters: {type: object, properties: {}, additionalProperties: false}
          max_tokens: 16
probes: false
findings: [{code: server-error, severity: error}]
