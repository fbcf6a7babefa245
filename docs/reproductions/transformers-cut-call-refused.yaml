description: A tool call that its limit cuts, not streamed. transformers 5.27.1 answers 400, if the model has a response template.
scripts:
  - name: cut-call-refused
    steps:
      - name: A
        body:
          messages:
            - {role: user, content: "Weather in Rome?"}
            - {role: assistant, content: 'Let me check. <tool_call>{"name": "weather", "arguments": {"city": "Rome"}}</tool_call>'}
            - {role: user, content: "Weather in Oslo?"}
            - {role: assistant, content: 'Let me check. <tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'}
            - {role: user, content: "Weather in Paris?"}
          tools: [{type: function, function: {name: weather}}]
          max_tokens: 20
          temperature: 0
findings:
  - {code: server-error, severity: error}
