description: A call is cut by max_tokens. On Messages, LiteLLM 1.115.1 answers 500.
upstream: {port: 9100}
scripts:
  - steps:
      - api: messages
        body:
          messages: [{role: user, content: Hi}]
          tools: [{name: weather, input_schema: {type: object}}]
          max_tokens: 9
        upstream:
          deltas: [{call: 0, name: weather, arguments: '{"city": "Os'}]
          finish: length
