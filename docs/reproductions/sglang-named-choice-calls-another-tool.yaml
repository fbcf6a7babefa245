description: "tool_choice names one of two tools. SGLang 1.0.1 calls the other."
scripts:
  - name: named-choice-calls-another-tool
    steps:
      - name: A
        expect: {tool: send_mail}
        body:
          messages: [{"role": "user", "content": "Call get_time."}]
          tools:
            - {"type": "function", "function": {"name": "get_time", "strict": true, "parameters": {"type": "object", "properties": {}, "additionalProperties": false}}}
            - {"type": "function", "function": {"name": "send_mail", "strict": true, "parameters": {"type": "object", "properties": {}, "additionalProperties": false}}}
          tool_choice: {"type": "function", "function": {"name": "send_mail"}}
          temperature: 0
          max_tokens: 40
probes: false
