description: The upstream answers 429 with Retry-After. LiteLLM 1.115.1 passes on the status without the header.
upstream: {port: 9100}
scripts:
  - steps:
      - body: {messages: [{role: user, content: Hi}]}
        upstream:
          failure: {status: 429, retry_after: 1}
