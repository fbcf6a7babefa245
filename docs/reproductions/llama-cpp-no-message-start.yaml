description: A streamed Messages reply whose first token is part of a character. llama.cpp 9222 sends no message_start.
scripts:
  - name: no-message-start
    steps:
      - name: A
        api: messages
        body:
          messages:
            - {role: user, content: Say 🦊}
            - {role: assistant, content: 🦊}
            - {role: user, content: Say 🦊}
            - {role: assistant, content: 🦊}
            - {role: user, content: Say 🦊}
          max_tokens: 16
          temperature: 0
          stream: true
