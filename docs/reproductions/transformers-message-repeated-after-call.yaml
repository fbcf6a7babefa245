description: A streamed tool call on Responses. transformers 5.27.1 sends the message again, if the model has a response template.
scripts:
  - name: message-repeated-after-call
    steps:
      - name: A
        api: responses
        body:
          input:
            - {role: user, content: "Weather in Rome?"}
            - {role: assistant, content: 'Let me check. <tool_call>{"name": "weather", "arguments": {"city": "Rome"}}</tool_call>'}
            - {role: user, content: "Weather in Oslo?"}
            - {role: assistant, content: 'Let me check. <tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'}
            - {role: user, content: "Weather in Paris?"}
          tools: [{type: function, name: weather}]
          max_output_tokens: 48
          temperature: 0
          stream: true
