description: Ever longer prompts, to find where replies turn to garbage, and whether small requests follow.

load: {requests: 26, concurrency: 1}          # twice through the sweep

workloads:
  - kind: chat
    name: sweep
    stream: 50%
    max_tokens: 100
    sweep: {over: prompt_tokens, start: 1, stop: 1000001, step: 1000}   # cut to the context, and thinned

chaos: {cancel: 0}
