description: "A stop string ends a streamed Responses call. SGLang 1.0.1 marks the item `incomplete` and the response `completed`."
scripts:
  - name: incomplete-call-in-completed-response
    steps:
      - name: A
        api: responses
        body:
          input: "Delete the drafts."
          tools:
            - {"type": "function", "name": "delete_dir", "strict": true, "parameters": {"type": "object", "properties": {"path": {"type": "string", "enum": ["/srv/app/cache/old/2024/january/reports/drafts"]}}, "required": ["path"], "additionalProperties": false}}
          tool_choice: "required"
          stop: ["cache"]
          temperature: 0
          max_output_tokens: 48
          stream: true
probes: false
