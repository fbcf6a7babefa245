description: A client leaves a stream before its first token. vllm-router 0.1.17 with `--policy round_robin` keeps the request open upstream.
upstream: {port: 9100}
scripts:
  - steps:
      - body: {messages: [{role: user, content: Hi}], stream: true}
        leave: {event: sent, delay: 1s}
        upstream:
          deltas: [{content: Hi}]
          first: 20s
