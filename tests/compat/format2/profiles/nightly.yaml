description: Eight hours of mixed load and hunting, with a fixed reference load to show decay and leaks.

extends: mixed
mode: nightly
target: {max_restarts: 20}                    # with target.launch or target.restart
load: {duration: 8h, concurrency: 16}
# notify: {webhook: "${SLACK_WEBHOOK}"}
