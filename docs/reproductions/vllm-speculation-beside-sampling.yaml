description: A greedy request beside a sampled one. With n-gram speculation on a CPU, vLLM gives it wrong tokens.
scripts:
  - name: speculation-beside-sampling
    repeat: 5
    steps:
      - name: alone
        api: completions
        body: &greedy
          prompt: The river is wide. The river is deep. The river is
          max_tokens: 16
          temperature: 0
          frequency_penalty: 0.1
      - name: sampled
        api: completions
        start: {of: alone}
        leave: {event: end, of: beside}
        body: {prompt: Once, max_tokens: 1500, ignore_eos: true, temperature: 0.7, stream: true}
      - name: beside
        api: completions
        start: {event: token, of: sampled}
        twin: alone
        expect: {same: text}
        body: *greedy
probes: false
