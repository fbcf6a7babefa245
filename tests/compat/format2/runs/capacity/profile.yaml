description: "Searches for the highest rate at which the `slo` holds, then overloads the server and checks that it recovers."
seed: 1
mode: capacity
target:
  url: http://127.0.0.1:40061
load:
  duration: 13s
  arrivals: constant
workloads:
  - {kind: chat, stream: 1, max_tokens: 12}
chaos:
  cancel: 0.1
workers: 1
