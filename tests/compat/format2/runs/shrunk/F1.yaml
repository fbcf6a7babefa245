description: "Reproduces protocol: A choice never ended"
seed: 1
target:
  url: http://127.0.0.1:46299
  max_restarts: 0
scripts:
  - name: protocol
    steps:
      - name: A
        body:
          "messages": [{"role": "user", "content": "Grüße, 世界"}]
          "n": 2
          "stream": true
          "max_tokens": 8
# loadchaos checksum c6a12d1c7b0d3537
