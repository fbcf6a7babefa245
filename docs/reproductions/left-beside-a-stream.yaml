description: A non-streamed client leaves beside a stream. llama.cpp 7700 and 9222 keep generating for it.
scripts:
  - name: left-beside-a-stream
    steps:
      - name: A
        leave: 15s
        body:
          messages: [{role: user, content: "Write a very long story, in twenty chapters."}]
          max_tokens: 1800
          ignore_eos: true
          stream: true
      - name: B
        start: {event: token, of: A}
        leave: {event: sent, delay: 500ms}
        body:
          messages: [{role: user, content: "Write a very long story, in twenty chapters."}]
          max_tokens: 1800
          ignore_eos: true
