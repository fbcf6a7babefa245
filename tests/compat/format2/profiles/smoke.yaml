description: Thirty requests of every kind, to see that a server and its settings work at all.

load: {requests: 30, concurrency: 4}

workloads:
  - {kind: chat, weight: 2, max_tokens: [16, 48], prompt_tokens: [4, 16]}
  - {kind: structured, depth: 1, prompt_tokens: [4, 16]}
  - {kind: tools, depth: 1, prompt_tokens: [4, 16]}

chaos: {cancel: 20%}
