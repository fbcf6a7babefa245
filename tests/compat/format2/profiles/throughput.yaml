description: Streamed chat of 256 tokens and nothing else, for speed. No cancels and no feature probes.

load: {duration: 1m, concurrency: 32}

workloads:
  - kind: chat
    stream: 100%
    max_tokens: 256
    prompt_tokens: 48
    # extra: {ignore_eos: true}               # where the server takes it, every reply has exactly 256 tokens

chaos: {cancel: 0}
probes: false
record: {exchanges: 0}
