description: A streamed call is cut by max_tokens. vLLM 0.28.0 ends it with `tool_calls`, not `length`.
scripts:
  - name: cut-call-reported-complete
    repeat: 2
    steps:
      - name: A
        body:
          messages:
            - role: user
              content: "Ticket QX-b-l-clgdb. Notes: station wheel guitar old kept doctor sold opened opened quiet quiet letter found\nCall save_file"
          tools:
            - type: function
              function:
                name: save_file
                description: Save file
                parameters:
                  type: object
                  properties: {status: {type: string, enum: [open, closed]}}
                  required: [status]
                  additionalProperties: false
                strict: true
          tool_choice: required
          max_tokens: 14
          stream: true
          stream_options: {include_usage: true}
