<?xml version="1.0" encoding="UTF-8"?>
<testsuites tests="67" failures="1" errors="0" time="0.384">
  <testsuite name="loadchaos smoke" timestamp="2027-01-02T07:19:13" tests="67" failures="1" errors="0" skipped="53" time="0.384">
    <properties>
      <property name="verdict" value="fail" />
      <property name="seed" value="1" />
      <property name="model" value="sim" />
      <property name="url" value="http://127.0.0.1:46299" />
    </properties>
    <testcase classname="loadchaos.run" name="reaches a verdict" time="0.384">
      <system-out>Result: 1 error in 6 requests over 0.4 s
Basis: The run had 0 replies checked, 12 of 65 checks tested, and 0 requests cancelled on purpose.
Requests: 6 sent: 6 completed, 0 cancelled on purpose, 0 refused as overloaded, 0 failed
Throughput: 2,682 tokens/s, 168 completed requests/s, over 0.0 s of load
Output: 96 tokens (96 counted as chunks, where no usage came)
Also sent: 9 requests to examine the server, not counted above</system-out>
    </testcase>
    <testcase classname="loadchaos.findings" name="protocol: choice-unfinished" time="0.000">
      <failure type="protocol" message="A choice never ended">F1: A choice never ended
Expected: Each choice ends with a finish reason.
Seen: of choices [0, 1], only [0] got one
When: at 0:00, in round 1, with 4 requests in flight
How often: 6 of 6 requests: 100% (95% interval 61% to 100%)
In common: the reply is streamed (streamed)
Replay: loadchaos replay runs/failed --finding F1
Shrink: loadchaos shrink runs/failed --finding F1</failure>
    </testcase>
    <testcase classname="loadchaos.exercised" name="The server stays up under the load" time="0.000">
      <system-out>Count: 1. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="The server answers a small request after the load" time="0.000">
      <system-out>Count: 1. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="Small requests that were right at the start are still right" time="0.000">
      <system-out>Count: 1. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="Every request makes progress" time="0.000">
      <system-out>Count: 6. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="The feature n works (one request can have several choices)" time="0.000">
      <system-out>Count: 1. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="Responses keep to the API's wire format" time="0.000">
      <system-out>Count: 6. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="No reply holds text from another request" time="0.000">
      <system-out>Count: 6. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="Text does not loop or turn to garbage" time="0.000">
      <system-out>Count: 6. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="Multi-byte characters arrive whole" time="0.000">
      <system-out>Count: 6. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="Tool and reasoning markup stays out of the text" time="0.000">
      <system-out>Count: 6. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="The server goes idle once its clients are gone" time="0.000">
      <system-out>Count: 1. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="The KV cache is given back when the server is idle" time="0.000">
      <system-out>Count: 1. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Valid requests are answered without an error" time="0.000">
      <skipped message="No reply was completed. See how the requests failed, or lower `chaos.cancel`." />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Replies are not cut off" time="0.000">
      <skipped message="No reply was completed. See how the requests failed, or lower `chaos.cancel`." />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Every choice comes, and ends as the API says" time="0.000">
      <skipped message="No reply was completed. See how the requests failed, or lower `chaos.cancel`." />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Invalid requests get a 4xx, not a 5xx" time="0.000">
      <skipped message="No invalid request was answered. `hunt` sends them, and so does a workload with `expect: {invalid: true}`." />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Sampling settings stay with their own request" time="0.000">
      <skipped message="This needs a server that enforces `logit_bias`, and a profile that forces tokens with it, such as `mixed`." />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Generation ends at a stop string" time="0.000">
      <skipped message="No reply reached a `stop` string on a server that enforces them. `mixed` and `hunt` send such requests." />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Generation ends at a stop token" time="0.000">
      <skipped message="This needs a server that enforces `stop_token_ids` and `logit_bias`. The `stop-with-format` profile sends both." />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Generation ends when the JSON value is finished" time="0.000">
      <skipped message="No reply under an enforced `response_format` got to the end of its JSON value. Add a `structured` workload, or raise its `max_tokens`." />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Structured output is JSON that fits its schema" time="0.000">
      <skipped message="No reply under an enforced `response_format` got to the end of its JSON value. Add a `structured` workload, or raise its `max_tokens`." />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Text obeys its regex, choice or grammar" time="0.000">
      <skipped message="No reply was completed under a regex, choice or grammar that the server enforces. `hunt` sends such requests." />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="A tool call that is forced or announced arrives" time="0.000">
      <skipped message="No reply was due to hold a call. Add a `tools` workload, on a server that enforces `tool_choice`." />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Tool calls name an offered tool and fit its schema" time="0.000">
      <skipped message="No reply held a whole tool call. Add a `tools` workload, turn on the server's tool parser, or raise `max_tokens`." />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Replies meet the profile's `expect`" time="0.000">
      <skipped message="No request with an `expect` was answered. Add one to a workload or to a script's step." />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Token counts in `usage` add up" time="0.000">
      <skipped message="No complete reply came with `usage`. A stream carries it only with `stream_options.include_usage`." />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Replies end at `max_tokens`, no later and no sooner" time="0.000">
      <skipped message="No reply with `usage` ran to its `max_tokens`. Lower `max_tokens` in a workload." />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Every token that is counted is delivered" time="0.000">
      <skipped message="No reply had `usage` that can be held against its text, as stops, `n` and hidden reasoning prevent that. Add a plain `chat` workload." />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="A step is computed as its twin was" time="0.000">
      <skipped message="No script's step with `expect.same` could be compared with its twin." />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="A streamed reply agrees with the same reply not streamed" time="0.000">
      <skipped message="No request was completed both streamed and not. `hunt` sends such pairs, and so does a script's step with `twin`." />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="The arguments of past tool calls reach the prompt" time="0.000">
      <skipped message="No two requests that differ in a past tool call were completed with `usage`. `hunt` sends such pairs, and so does a script's step with `twin`." />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Stop tokens still work under `response_format`" time="0.000">
      <skipped message="No request with a stop token was completed both with `response_format` and without. `hunt` sends such pairs, and so does a script's step with `twin`." />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="A request that continues a stored reply gets that history, and no other" time="0.000">
      <skipped message="No request with `previous_response_id` was completed with `usage`. The ingredient `chain` sends them." />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="One conversation gets the same prompt, calls and ending through two APIs" time="0.000">
      <skipped message="No request was completed through two APIs. The ingredient `across-apis` sends such pairs." />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Each input gets one vector, of the model's size" time="0.000">
      <skipped message="No embeddings request was answered. Add an `embeddings` workload, on a server with such a model." />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Vectors are finite, not zero, and as long as at the start" time="0.000">
      <skipped message="No embeddings request was answered. Add an `embeddings` workload, on a server with such a model." />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="A batch of texts counts the tokens that they count alone" time="0.000">
      <skipped message="No embeddings request was answered. Add an `embeddings` workload, on a server with such a model." />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="A vector under load matches its own text's solo vector" time="0.000">
      <skipped message="No text with a solo vector was embedded. This needs an `embeddings` workload, probes, and a server that gives one text the same vector twice." />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Replies of the workload custom" time="0.000">
      <skipped message="all ended too soon; raise its max_tokens" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="The server survives clients that leave halfway through the upload" time="0.000">
      <skipped message="the profile has chaos.cancel: 0" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="The server survives clients that leave before the first token" time="0.000">
      <skipped message="the profile has chaos.cancel: 0" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="The server survives clients that leave while waiting for a non-streamed reply" time="0.000">
      <skipped message="the profile has chaos.cancel: 0" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="The server survives clients that leave mid-stream" time="0.000">
      <skipped message="the profile has chaos.cancel: 0" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="The server survives clients that leave inside a tool call" time="0.000">
      <skipped message="the profile has chaos.cancel: 0" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="A cancel frees its slot (streamed, in decode, alone)" time="0.000">
      <skipped message="the profile has chaos.cancel: 0" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="A cancel frees its slot (not streamed, in decode, beside a neighbour)" time="0.000">
      <skipped message="the profile has chaos.cancel: 0" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="A cancel frees its slot (streamed, in prefill, alone)" time="0.000">
      <skipped message="the profile has chaos.cancel: 0" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="A cancel frees its slot (not streamed, in decode, alone)" time="0.000">
      <skipped message="the profile has chaos.cancel: 0" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="A cancel frees its slot (streamed, in decode, beside a neighbour)" time="0.000">
      <skipped message="the profile has chaos.cancel: 0" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="A cancel frees its slot (not streamed, in prefill, alone)" time="0.000">
      <skipped message="the profile has chaos.cancel: 0" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="A cancel frees its slot (streamed, in prefill, beside a neighbour)" time="0.000">
      <skipped message="the profile has chaos.cancel: 0" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="The server's log has no fatal line and no new traceback" time="0.000">
      <skipped message="loadchaos cannot see the server's log; set target.log, target.logs or target.launch" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Replies under load match those computed with no other load" time="0.000">
      <skipped message="it needs a load of 8 s or more on this server; give a longer --duration" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Replies are computed rightly after a cache hit" time="0.000">
      <skipped message="it needs a load of 8 s or more on this server; give a longer --duration" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Replies are computed rightly after a cancel" time="0.000">
      <skipped message="it needs a load of 8 s or more on this server; give a longer --duration" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Replies are computed rightly after a cancel and retry" time="0.000">
      <skipped message="it needs a load of 8 s or more on this server; give a longer --duration" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Replies are computed rightly after a preemption" time="0.000">
      <skipped message="it needs a load of 8 s or more on this server; give a longer --duration" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Replies are computed rightly after another adapter" time="0.000">
      <skipped message="it needs a load of 8 s or more on this server; give a longer --duration" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="A streamed reply is the same as the whole one, reasoning included" time="0.000">
      <skipped message="the server does not repeat its replies exactly, or no load ran for long enough" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="No request makes all streams stand still" time="0.000">
      <skipped message="no streamed request had output" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Speed holds under a steady load" time="0.000">
      <skipped message="it needs an even load of 20 s and 100 requests, or 10 reference rounds of the nightly profile between restarts" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Memory does not keep growing" time="0.000">
      <skipped message="it needs an even load of 20 s and 100 requests, or 10 reference rounds of the nightly profile between restarts" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Open file descriptors do not keep growing" time="0.000">
      <skipped message="it needs an even load of 20 s and 100 requests, or 10 reference rounds of the nightly profile between restarts" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="The prefix cache reuses what it has room to keep" time="0.000">
      <skipped message="no request started like an earlier one; run the `agents` profile" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Requests are still served when the server preempts under pressure" time="0.000">
      <skipped message="the server's preemption counter did not rise: the load never overfilled its KV cache" />
    </testcase>
  </testsuite>
</testsuites>
