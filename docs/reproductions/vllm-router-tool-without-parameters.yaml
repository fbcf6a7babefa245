description: A tool has no `parameters`. vllm-router 0.1.17 answers 422.
upstream: {port: 9100}
scripts:
  - steps:
      - body:
          messages: [{role: user, content: Hi}]
          tools: [{type: function, function: {name: ping}}]
        upstream:
          deltas: [{content: Hi}]
