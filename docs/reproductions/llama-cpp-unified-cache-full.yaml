description: Four replies that each fit the context. llama.cpp 9222 with `-np 4 -c 512 --kv-unified` fails them all.
load: {requests: 4, concurrency: 4}
workloads:
  - kind: chat
    prompt_tokens: 4
    max_tokens: 400
    stream: 0%
    ingredients: {ignore-eos: 100%}
chaos: {cancel: 0}
