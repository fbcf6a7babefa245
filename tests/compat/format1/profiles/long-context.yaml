description: Ever longer prompts, to find where replies turn to garbage, and whether small requests follow.

load: {requests: 26, concurrency: 1}          # twice through the sweep

workloads:
  - kind: chat
    name: sweep
    stream: 50%
    max_tokens: 100
    sweep: {over: prompt_tokens, start: 1, stop: 12001, step: 1000}   # cut to the server's context

chaos: {cancel: 0}
