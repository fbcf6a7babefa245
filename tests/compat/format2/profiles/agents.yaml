description: Long tool-using sessions over one shared system prompt, up to and past the context limit.

load: {duration: 5m, concurrency: 8}          # eight sessions at a time

workloads:
  - kind: session
    turns: [24, 64]
    branch: 10%                               # the share of turns with a second request beside them
    edit: 5%                                  # the share that change an earlier turn
    # prefix_tokens: 20000                    # left out, these two fit the server's context and speed
    # result_tokens: [200, 2000]

chaos: {cancel: 10%}                          # each cancelled turn is sent again
