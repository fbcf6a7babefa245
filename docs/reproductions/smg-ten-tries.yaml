description: The upstream reads a request and closes the connection. smg 1.13.0 sends it 10 times.
upstream: {port: 9100}
scripts:
  - steps:
      - body: {messages: [{role: user, content: Hi}]}
        upstream:
          failure: {how: drop}
