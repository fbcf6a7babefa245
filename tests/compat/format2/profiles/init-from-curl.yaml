# A loadchaos profile. Check it with `loadchaos validate FILE`, and run it with `loadchaos run FILE`.
# Every key has a default; `loadchaos schema` describes them all.

# Made from curl commands. Check that target.url is a server that you may test.
target:
  url: http://127.0.0.1:8000
  model: m
workloads:
  - name: curl-1
    kind: custom
    body: {"model": "m", "messages": [{"role": "user", "content": "Grüße, 世界"}], "n": 2, "stream": true}

# The defaults, to change:
# load: {duration: 1m, concurrency: 8}   # or rate: 20 (a second), or requests: 100
# chaos: {cancel: 30%}                   # the share of requests whose client leaves; 0 lets all finish
