description: A forced tool call. vLLM with the guidance backend refuses it, for a grammar that it built itself.
scripts:
  - name: guidance-forced-call
    repeat: 3
    steps:
      - body:
          max_tokens: 32
          messages: [{role: user, content: What time is it?}]
          tools: [{type: function, function: {name: get_time, parameters: {type: object, properties: {}}}}]
          tool_choice: required
probes: false
