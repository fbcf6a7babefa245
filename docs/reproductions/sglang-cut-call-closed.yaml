description: "A streamed call is cut by max_tokens. SGLang 1.0.1 closes its arguments so that they look whole."
scripts:
  - name: cut-call-closed
    steps:
      - name: A
        body:
          messages: [{"role": "user", "content": "Delete the drafts."}]
          tools:
            - {"type": "function", "function": {"name": "delete_dir", "strict": true, "parameters": {"type": "object", "properties": {"path": {"type": "string", "enum": ["/srv/app/cache/old/2024/january/reports/drafts"]}}, "required": ["path"], "additionalProperties": false}}}
          tool_choice: "required"
          temperature: 0
          max_tokens: 32
          stream: true
          stream_options: {"include_usage": true}
