description: Chat, structured output and tool calls at once, while three clients in ten leave.

target:
  # url: http://127.0.0.1:8000
  # launch: vllm serve my-model --port 8000   # loadchaos starts, watches and restarts it
  # log: server.log                           # or follows the log of a server started elsewhere
  max_restarts: 3

load: {duration: 1m, concurrency: 16}         # or rate: 20 (a second), or stages

workloads:
  - kind: chat
    weight: 6
    max_tokens: [32, 256]                     # a number or a range
    stream: 80%
    turns: [1, 2]
    languages: [english, english, english, english, chinese, russian, arabic, emoji]
    ingredients:                              # the share of requests that gets each
      shared-prefix: 15%
      logit-bias: 10%                         # a known answer
      stop-string: 10%
      twin: 5%                                # the same request streamed and not
  - kind: structured
    weight: 2
    languages: [english, english, english, chinese, emoji]
    ingredients: {twin: 5%}
  - kind: tools
    weight: 2
    depth: [1, 2]
    languages: [english, english, english, chinese]
    ingredients: {twin: 5%}

chaos: {cancel: 30%}                          # the share of requests whose client leaves
