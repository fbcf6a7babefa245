description: A tool is strict. vllm-router 0.1.17 drops `strict`.
upstream: {port: 9100}
scripts:
  - steps:
      - body:
          messages: [{role: user, content: Hi}]
          tools: [{type: function, function: {name: ping, strict: true, parameters: {type: object}}}]
        upstream:
          deltas: [{content: Hi}]
