description: Thirty requests of every kind, to see that a server and its 
  settings work at all.
seed: 1
target:
  url: http://127.0.0.1:44575
load:
  requests: 30
  concurrency: 4
workloads:
- {kind: chat, weight: 2, max_tokens: [16, 48], prompt_tokens: [4, 16]}
- {kind: structured, prompt_tokens: [4, 16], depth: 1}
- {kind: tools, prompt_tokens: [4, 16], depth: 1}
chaos:
  cancel: 0.2
workers: 1
slo:
- {ttft: {p50: 0.01ms}}
