description: Searches for the highest rate at which the `slo` holds, then overloads the server and checks that it recovers.

mode: capacity
load:
  duration: 10m
  arrivals: constant                          # poisson gives a lower figure, and one that varies more
chaos: {cancel: 10%}

workloads:
  - {kind: chat, weight: 6}
  - {kind: structured, weight: 2}
  - {kind: tools, weight: 2, second_turn: 0}  # so that each arrival is one request

# Without an slo, 95% of first tokens must come within five times the idle server's.
# slo: {ttft: {p95: 2s}, tpot: {p95: 100ms}}
