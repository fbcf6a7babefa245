description: A gateway from both sides. loadchaos serves its upstream too, so no model is needed.

mode: gateway
upstream:
  port: 9100                                  # where the gateway must forward to
  # replicas: 2                               # on ports 9100 and 9101
  # exclude: [outage]                         # for a gateway that others use
load: {duration: 1m, concurrency: 64}
