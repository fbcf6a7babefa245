description: A seed on a prompt of more than 256 tokens. With --max-num-batched-tokens 256, vLLM on a CPU dies.
load: {requests: 2, concurrency: 1}
workloads:
  - kind: chat
    prompt_tokens: 600
    max_tokens: 8
    extra: {seed: 7, temperature: 0.9}
chaos: {cancel: 0}
probes: false
