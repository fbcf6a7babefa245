description: A forced call on Messages. pythia-14m writes `true` as its arguments, and vLLM answers with a 400.
scripts:
  - name: arguments-not-an-object
    repeat: 3
    steps:
      - api: messages
        body:
          max_tokens: 40
          temperature: 0
          messages: [{role: user, content: Say hello.}]
          tools: [{name: get_time, input_schema: {type: object, properties: {}}}]
          tool_choice: {type: any}
probes: false
