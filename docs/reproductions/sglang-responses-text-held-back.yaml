description: "A streamed Responses request offers a tool. SGLang 1.0.1 holds its text back to the end; set the ttft limit below the time of 100 tokens."
scripts:
  - name: responses-text-held-back
    steps:
      - name: A
        api: responses
        body:
          input: "Write a long story about a dog."
          tools:
            - {"type": "function", "name": "get_time", "parameters": {"type": "object", "properties": {}, "additionalProperties": false}}
          temperature: 0
          max_output_tokens: 100
          stream: true
slo: {ttft: {p50: 5s}}
probes: false
