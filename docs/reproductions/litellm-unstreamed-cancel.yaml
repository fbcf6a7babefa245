description: A client leaves a reply that is not streamed. By default, LiteLLM 1.115.1 keeps the request open upstream.
upstream: {port: 9100}
scripts:
  - steps:
      - body: {messages: [{role: user, content: Hi}]}
        leave: {event: sent, delay: 3s}
        upstream:
          deltas: [{content: Hi}]
          first: 20s
