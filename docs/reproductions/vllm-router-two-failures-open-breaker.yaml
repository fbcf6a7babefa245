description: Two requests get a 500 from the upstream. vllm-router 0.1.17 then refuses everyone, while /health says 200.
upstream: {port: 9100}
scripts:
  - steps:
      - name: first
        body: {messages: [{role: user, content: Hi}]}
        upstream:
          failure: {status: 500}
      - name: second
        start: {of: first}
        body: {messages: [{role: user, content: Hi}]}
        upstream:
          failure: {status: 500}
