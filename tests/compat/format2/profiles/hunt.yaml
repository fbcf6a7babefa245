description: Short rounds of random ingredients, to find bugs that nobody has named. It may crash the target.

mode: hunt
target: {max_restarts: 20}                    # with target.launch or target.restart
load: {duration: 10m}

hunt:
  max_concurrency: 64
  # exclude: [overlong, saturate]             # for a server that others use
  # max_tokens: 512
  # max_prompt_tokens: 2000
  # stop_on_first: true
