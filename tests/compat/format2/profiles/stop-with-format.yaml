description: Stop tokens and stop strings, with response_format and without, with and without an image.

# Stop ids belong to the model. Without them, a token is forced by logit_bias and named as the stop.
# target: {stop_token_ids: [128009]}

load: {requests: 80, concurrency: 4}

workloads:
  - kind: structured
    name: stop-token
    weight: 2
    max_tokens: 200
    ingredients: {stop-token: 100%, image: 50%, twin: 100%}   # the twin has no response_format
  - kind: structured
    name: stop-string
    formats: [json_schema]
    max_tokens: 200
    ingredients: {stop-string: 100%, image: 50%}
  - kind: chat
    name: no-format
    max_tokens: 64
    ingredients: {stop-token: 50%, stop-string: 50%, image: 50%}

chaos: {cancel: 0}
