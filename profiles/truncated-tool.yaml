description: Tool calls cut by max_tokens at every point, tool history, and replies that stop at their first token.

load: {requests: 300, concurrency: 4}

workloads:
  - kind: custom
    name: cut-call
    weight: 4
    stream: 50%
    sweep: {over: max_tokens, start: 1, stop: 97, step: 4}
    ingredients: {twin: 100%, n: 15%}         # each cut both ways, streamed and not
    body: &note
      messages: [{role: user, content: "请保存这条笔记 📝，然后说“好的”。"}]
      tool_choice: required
      tools:
        - type: function
          function:
            name: save_note
            description: Save a note.
            strict: true
            parameters:
              type: object
              properties:
                text:
                  type: string
                  const: "灯塔 🌊 keeper's log: ветер north, 雨 at dawn 🌧, two boats home, one still out; 明天 we mend the nets 🧵 and count the oil, then rest."
              required: [text]
              additionalProperties: false
  - kind: custom
    name: cut-late                            # a model that thinks calls the tool only after the sweep's limits
    weight: 3
    stream: 50%
    ingredients: {cut-answer: 100%, n: 15%}
    body: *note
  - kind: tools
    name: history                             # twins whose past calls differ in size; prompt_tokens must follow
    weight: 2
    depth: 1
    second_turn: 0
    languages: [english, chinese]
    ingredients: {twin: 100%, cut-short: 20%}
  - kind: chat
    name: first-token
    max_tokens: 16
    ingredients: {stop-token: 50%, one-token: 50%}

chaos: {cancel: 0}
