description: "Short rounds of random ingredients, to find bugs that nobody has named. It may crash the target."
seed: 1
mode: hunt
target:
  url: http://127.0.0.1:43299
  max_restarts: 20
load:
  duration: 30s
hunt:
  max_concurrency: 3
  max_tokens: 48
  max_prompt_tokens: 64
workers: 1
