description: "Thirty requests of every kind, to see that a server and its settings work at all."
seed: 1
target:
  url: http://127.0.0.1:46299
load:
  duration: 1m
  rate: 4
workloads:
  - kind: custom
    body: {"messages": [{"role": "user", "content": "Grüße, 世界"}], "n": 2, "stream": true, "max_tokens": 8}
chaos:
  cancel: 0
workers: 1
