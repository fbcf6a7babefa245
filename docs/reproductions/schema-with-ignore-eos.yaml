description: A schema with ignore_eos. llama.cpp 9222 aborts; vLLM 0.28.0 fails the request.
scripts:
  - name: schema-with-ignore-eos
    repeat: 3
    steps:
      - name: A
        body:
          messages: [{role: user, content: Describe the ticket.}]
          max_tokens: 160
          ignore_eos: true
          response_format:
            type: json_schema
            json_schema:
              name: answer
              strict: true
              schema:
                type: object
                properties: {city: {type: string, enum: [red, green, blue]}}
                required: [city]
                additionalProperties: false
