description: A tool is strict. LiteLLM 1.115.1, with the provider `hosted_vllm`, drops `strict` and `additionalProperties`.
upstream: {port: 9100}
scripts:
  - steps:
      - body:
          messages: [{role: user, content: Hi}]
          tools:
            - type: function
              function: {name: ping, strict: true, parameters: {type: object, properties: {}, additionalProperties: false}}
        upstream:
          deltas: [{content: Hi}]
