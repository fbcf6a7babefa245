description: Starts llama.cpp, and sends it chat and structured output with varied options while some clients leave.

seed: 1
target:
  url: http://127.0.0.1:8000
  launch: tests/real/serve llama.cpp-9222 8000
  max_restarts: 0                             # the run ends at a crash
  notes:                                      # for the report and the bug report
    build: llama.cpp 9222 from conda-forge, on a CPU
    weights: SmolLM2-135M-Instruct, Q8_0
    flags: --jinja --chat-template-file tools.jinja --metrics -np 4 -c 8192
load: {duration: 5m, concurrency: 4}
workloads:
  - {kind: chat, max_tokens: 32}
  - kind: structured
    weight: 3
    ingredients: {logprobs: 30%, penalties: 30%, ignore-eos: 30%}    # the share of requests that gets each
chaos: {cancel: 20%}
