description: A seed on a prompt that is longer than one prefill chunk. The engine of vLLM 0.28.0 on a CPU dies.
load: {requests: 2, concurrency: 1}
workloads:
  - kind: chat
    prompt_tokens: 5100
    max_tokens: 8
    extra: {seed: 7, temperature: 0.9}
chaos: {cancel: 0}
probes: false
