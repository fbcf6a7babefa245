<?xml version="1.0" encoding="UTF-8"?>
<testsuites tests="172" failures="1" errors="0" time="6.399">
  <testsuite name="loadchaos hunt" timestamp="2027-01-02T07:19:26" tests="172" failures="1" errors="0" skipped="101" time="6.399">
    <properties>
      <property name="verdict" value="fail" />
      <property name="seed" value="1" />
      <property name="model" value="sim" />
      <property name="url" value="http://127.0.0.1:43299" />
    </properties>
    <testcase classname="loadchaos.run" name="reaches a verdict" time="6.399">
      <system-out>Result: 1 error in 35 requests over 6.4 s
Basis: The run had 4 replies checked, 69 of 170 checks tested, and 1 request cancelled on purpose.
Note: This hunt checked only 4 replies, and tried 11 of its 53 ways to vary a request. To try each 10 times would take this server 2 min or more.
Note: These request options gave no error but were not seen to work, so the server may ignore them: penalties.
Requests: 35 sent: 4 completed, 1 cancelled on purpose, 0 refused as overloaded, 30 failed
Cancels: 1 mid-stream
Throughput: 112 tokens/s, 5.08 completed requests/s, over 0.8 s of load
Output: 88 tokens (30 counted as chunks, where no usage came)
Also sent: 238 requests to examine the server, not counted above
Mixed: 53 kinds of request; 48 of their 1,378 combinations of two were in flight at once</system-out>
    </testcase>
    <testcase classname="loadchaos.findings" name="crash: gone" time="0.000">
      <failure type="crash" message="The server or its engine died">F1: The server or its engine died
Expected: The server lives through valid requests and clients that leave.
Seen: it stopped answering: connection refused
When: at 0:02, in round 1, with 3 requests in flight
Just before: the client of 1.2.c (plain) left mid-stream after 2 chunks (FIN), 0.6 ms earlier; 1 other client left in the seconds before
Impact: 30 requests failed because of it
Replay: loadchaos replay runs/hunt --finding F1
Shrink: loadchaos shrink runs/hunt --finding F1</failure>
    </testcase>
    <testcase classname="loadchaos.exercised" name="The server stays up under the load" time="0.000">
      <system-out>Count: 1. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="Every request makes progress" time="0.000">
      <system-out>Count: 4. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="The feature messages works (the Messages API is served)" time="0.000">
      <system-out>Count: 1. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="The feature responses works (the Responses API is served)" time="0.000">
      <system-out>Count: 1. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="The feature embeddings works (the embeddings API is served)" time="0.000">
      <system-out>Count: 1. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="The feature ignore_eos works (a reply can be made to run to its limit)" time="0.000">
      <system-out>Count: 1. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="The feature stop works (a reply ends at a stop string)" time="0.000">
      <system-out>Count: 2. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="The feature logit_bias works (a token can be forced)" time="0.000">
      <system-out>Count: 2. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="The feature json_schema works (a reply can be made to fit a JSON schema)" time="0.000">
      <system-out>Count: 3. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="The feature tool_required works (a call to some tool can be forced)" time="0.000">
      <system-out>Count: 3. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="The feature json_object works (a reply can be made to be JSON)" time="0.000">
      <system-out>Count: 3. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="The feature tool_named works (a call to one named tool can be forced)" time="0.000">
      <system-out>Count: 3. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="The feature tools works (tools can be offered, and calls to them are parsed)" time="0.000">
      <system-out>Count: 1. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="The feature strict works (a forced call's arguments fit the tool's schema)" time="0.000">
      <system-out>Count: 10. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="The feature stop_token_ids works (a reply ends at a stop token)" time="0.000">
      <system-out>Count: 2. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="The feature n works (one request can have several choices)" time="0.000">
      <system-out>Count: 1. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="The feature logprobs works (a reply can list its tokens' logprobs)" time="0.000">
      <system-out>Count: 1. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="The feature completions works (the Completions API is served)" time="0.000">
      <system-out>Count: 1. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="The feature chains works (a request can continue a stored reply)" time="0.000">
      <system-out>Count: 2. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="The feature images works (a prompt can hold an image)" time="0.000">
      <system-out>Count: 1. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="The feature grammar works (a reply can be made to follow a grammar)" time="0.000">
      <system-out>Count: 1. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="The feature regex works (a reply can be made to match a regex)" time="0.000">
      <system-out>Count: 1. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="The feature choice works (a reply can be made to be one of a list of texts)" time="0.000">
      <system-out>Count: 1. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="The feature stop works on the Messages API (a reply ends at a stop string)" time="0.000">
      <system-out>Count: 2. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="The feature json_schema works on the Messages API (a reply can be made to fit a JSON schema)" time="0.000">
      <system-out>Count: 3. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="The feature tool_required works on the Messages API (a call to some tool can be forced)" time="0.000">
      <system-out>Count: 3. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="The feature tool_named works on the Messages API (a call to one named tool can be forced)" time="0.000">
      <system-out>Count: 3. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="The feature tools works on the Messages API (tools can be offered, and calls to them are parsed)" time="0.000">
      <system-out>Count: 1. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="The feature strict works on the Messages API (a forced call's arguments fit the tool's schema)" time="0.000">
      <system-out>Count: 10. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="The feature images works on the Messages API (a prompt can hold an image)" time="0.000">
      <system-out>Count: 1. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="The feature ignore_eos works on the Responses API (a reply can be made to run to its limit)" time="0.000">
      <system-out>Count: 1. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="The feature stop works on the Responses API (a reply ends at a stop string)" time="0.000">
      <system-out>Count: 2. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="The feature json_schema works on the Responses API (a reply can be made to fit a JSON schema)" time="0.000">
      <system-out>Count: 3. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="The feature tool_required works on the Responses API (a call to some tool can be forced)" time="0.000">
      <system-out>Count: 3. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="The feature json_object works on the Responses API (a reply can be made to be JSON)" time="0.000">
      <system-out>Count: 3. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="The feature tool_named works on the Responses API (a call to one named tool can be forced)" time="0.000">
      <system-out>Count: 3. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="The feature tools works on the Responses API (tools can be offered, and calls to them are parsed)" time="0.000">
      <system-out>Count: 1. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="The feature strict works on the Responses API (a forced call's arguments fit the tool's schema)" time="0.000">
      <system-out>Count: 10. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="The feature logprobs works on the Responses API (a reply can list its tokens' logprobs)" time="0.000">
      <system-out>Count: 1. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="The feature images works on the Responses API (a prompt can hold an image)" time="0.000">
      <system-out>Count: 1. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="Valid requests are answered without an error" time="0.000">
      <system-out>Count: 34. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="Replies are not cut off" time="0.000">
      <system-out>Count: 4. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="Responses keep to the API's wire format" time="0.000">
      <system-out>Count: 6. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="No reply holds text from another request" time="0.000">
      <system-out>Count: 6. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="Sampling settings stay with their own request" time="0.000">
      <system-out>Count: 6. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="Text does not loop or turn to garbage" time="0.000">
      <system-out>Count: 6. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="Multi-byte characters arrive whole" time="0.000">
      <system-out>Count: 6. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="Tool and reasoning markup stays out of the text" time="0.000">
      <system-out>Count: 5. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="Text obeys its regex, choice or grammar" time="0.000">
      <system-out>Count: 1. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="Token counts in `usage` add up" time="0.000">
      <system-out>Count: 4. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="Replies end at `max_tokens`, no later and no sooner" time="0.000">
      <system-out>Count: 2. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="Every token that is counted is delivered" time="0.000">
      <system-out>Count: 4. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="Every choice comes, and ends as the API says" time="0.000">
      <system-out>Count: 4. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="A request that continues a stored reply gets that history, and no other" time="0.000">
      <system-out>Count: 1. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="The server survives clients that leave mid-stream" time="0.000">
      <system-out>Count: 1. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="Requests with plain" time="0.000">
      <system-out>Count: 1. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="Requests with grammar" time="0.000">
      <system-out>Count: 2. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="Requests with multibyte" time="0.000">
      <system-out>Count: 1. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="Requests with special-characters" time="0.000">
      <system-out>Count: 2. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="Requests with cut-short" time="0.000">
      <system-out>Count: 1. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="Requests with seed" time="0.000">
      <system-out>Count: 1. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="Requests with responses" time="0.000">
      <system-out>Count: 3. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="Requests with leave-decoding" time="0.000">
      <system-out>Count: 1. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="Requests with chain" time="0.000">
      <system-out>Count: 1. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="Requests with streamed" time="0.000">
      <system-out>Count: 5. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="Requests with not-streamed" time="0.000">
      <system-out>Count: 1. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="Replies under load match those computed with no other load" time="0.000">
      <system-out>Count: 1 (a shift of more than 0.02 in a logprob would have been seen). Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="Replies are computed rightly after a cancel" time="0.000">
      <system-out>Count: 1. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="A streamed reply is the same as the whole one, reasoning included" time="0.000">
      <system-out>Count: 1. Each number is how often the check could have failed; what did fail is a finding.</system-out>
    </testcase>
    <testcase classname="loadchaos.not-tested" name="The server answers a small request after the load" time="0.000">
      <skipped message="no load ran to its end" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="The server goes idle once its clients are gone" time="0.000">
      <skipped message="no load ran to its end" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="The KV cache is given back when the server is idle" time="0.000">
      <skipped message="no load ran to its end" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Small requests that were right at the start are still right" time="0.000">
      <skipped message="no load ran to its end, or no small request was right at the start" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="The feature penalties works (presence and frequency penalties change a reply)" time="0.000">
      <skipped message="Not seen to work: the server takes it, to no effect. Requests that use it are judged as plain replies. Check the server's flags, or name it in `require` to fail the run without it." />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="The feature ignore_eos works on the Messages API (a reply can be made to run to its limit)" time="0.000">
      <skipped message="Not seen to work: the server takes it, to no effect. Requests that use it are judged as plain replies. Check the server's flags, or name it in `require` to fail the run without it." />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Invalid requests get a 4xx, not a 5xx" time="0.000">
      <skipped message="No invalid request was answered. `hunt` sends them, and so does a workload with `expect: {invalid: true}`." />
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
    <testcase classname="loadchaos.not-tested" name="A tool call that is forced or announced arrives" time="0.000">
      <skipped message="No reply was due to hold a call. Add a `tools` workload, on a server that enforces `tool_choice`." />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Tool calls name an offered tool and fit its schema" time="0.000">
      <skipped message="No reply held a whole tool call. Add a `tools` workload, turn on the server's tool parser, or raise `max_tokens`." />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Replies meet the profile's `expect`" time="0.000">
      <skipped message="No request with an `expect` was answered. Add one to a workload or to a script's step." />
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
    <testcase classname="loadchaos.not-tested" name="The server survives clients that leave halfway through the upload" time="0.000">
      <skipped message="no client left at that point" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="The server survives clients that leave before the first token" time="0.000">
      <skipped message="no client left at that point" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="The server survives clients that leave while waiting for a non-streamed reply" time="0.000">
      <skipped message="no client left at that point" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="The server survives clients that leave inside a tool call" time="0.000">
      <skipped message="no client left at that point" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Requests with completions" time="0.000">
      <skipped message="no request with it got far enough for it to act; it needs a longer run" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Requests with json-object" time="0.000">
      <skipped message="no request with it got far enough for it to act; it needs a longer run" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Requests with json-schema" time="0.000">
      <skipped message="no request with it got far enough for it to act; it needs a longer run" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Requests with regex" time="0.000">
      <skipped message="no request with it got far enough for it to act; it needs a longer run" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Requests with choice" time="0.000">
      <skipped message="no request with it got far enough for it to act; it needs a longer run" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Requests with tool-auto" time="0.000">
      <skipped message="no request with it got far enough for it to act; it needs a longer run" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Requests with tool-required" time="0.000">
      <skipped message="no request with it got far enough for it to act; it needs a longer run" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Requests with tool-named" time="0.000">
      <skipped message="no request with it got far enough for it to act; it needs a longer run" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Requests with embeddings" time="0.000">
      <skipped message="no request with it got far enough for it to act; it needs a longer run" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Requests with tool-parallel" time="0.000">
      <skipped message="no request with it got far enough for it to act; it needs a longer run" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Requests with tool-no-parameters" time="0.000">
      <skipped message="no request with it got far enough for it to act; it needs a longer run" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Requests with tool-result" time="0.000">
      <skipped message="no request with it got far enough for it to act; it needs a longer run" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Requests with long-prompt" time="0.000">
      <skipped message="no request with it got far enough for it to act; it needs a longer run" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Requests with shared-prefix" time="0.000">
      <skipped message="no request with it got far enough for it to act; it needs a longer run" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Requests with image" time="0.000">
      <skipped message="no request with it got far enough for it to act; it needs a longer run" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Requests with not-strict" time="0.000">
      <skipped message="no request with it got far enough for it to act; it needs a longer run" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Requests with long-output" time="0.000">
      <skipped message="no request with it got far enough for it to act; it needs a longer run" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Requests with one-token" time="0.000">
      <skipped message="no request with it got far enough for it to act; it needs a longer run" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Requests with ignore-eos" time="0.000">
      <skipped message="no request with it got far enough for it to act; it needs a longer run" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Requests with logprobs" time="0.000">
      <skipped message="no request with it got far enough for it to act; it needs a longer run" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Requests with penalties" time="0.000">
      <skipped message="no request with it got far enough for it to act; it needs a longer run" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Requests with n" time="0.000">
      <skipped message="no request with it got far enough for it to act; it needs a longer run" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Requests with logit-bias" time="0.000">
      <skipped message="no request with it got far enough for it to act; it needs a longer run" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Requests with stop-string" time="0.000">
      <skipped message="no request with it got far enough for it to act; it needs a longer run" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Requests with stop-token" time="0.000">
      <skipped message="no request with it got far enough for it to act; it needs a longer run" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Requests with same-id" time="0.000">
      <skipped message="no request with it got far enough for it to act; it needs a longer run" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Requests with broken-schema" time="0.000">
      <skipped message="no request with it got far enough for it to act; it needs a longer run" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Requests with bad-values" time="0.000">
      <skipped message="no request with it got far enough for it to act; it needs a longer run" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Requests with messages" time="0.000">
      <skipped message="no request with it got far enough for it to act; it needs a longer run" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Requests with leave-early" time="0.000">
      <skipped message="no request with it got far enough for it to act; it needs a longer run" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Requests with leave-together" time="0.000">
      <skipped message="no request with it got far enough for it to act; it needs a longer run" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Requests with leave-uploading" time="0.000">
      <skipped message="no request with it got far enough for it to act; it needs a longer run" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Requests with half-close" time="0.000">
      <skipped message="no request with it got far enough for it to act; it needs a longer run" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Requests with read-slowly" time="0.000">
      <skipped message="no request with it got far enough for it to act; it needs a longer run" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Requests with stop-reading" time="0.000">
      <skipped message="no request with it got far enough for it to act; it needs a longer run" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Requests with twin" time="0.000">
      <skipped message="no request with it got far enough for it to act; it needs a longer run" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Requests with retry" time="0.000">
      <skipped message="no request with it got far enough for it to act; it needs a longer run" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Requests with during-prefill" time="0.000">
      <skipped message="no request with it got far enough for it to act; it needs a longer run" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Requests with cut-answer" time="0.000">
      <skipped message="no request with it got far enough for it to act; it needs a longer run" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Requests with across-apis" time="0.000">
      <skipped message="no request with it got far enough for it to act; it needs a longer run" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Requests with session" time="0.000">
      <skipped message="no request with it got far enough for it to act; it needs a longer run" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Requests with saturate" time="0.000">
      <skipped message="no request with it got far enough for it to act; it needs a longer run" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Requests with no-limit" time="0.000">
      <skipped message="the profile caps tokens" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Requests with context-edge" time="0.000">
      <skipped message="the profile caps tokens" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Requests with overlong" time="0.000">
      <skipped message="the profile caps tokens" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Requests with overfill-cache" time="0.000">
      <skipped message="the profile caps tokens" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Requests with cancelled-prefills" time="0.000">
      <skipped message="the profile caps tokens" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Requests with long-replies" time="0.000">
      <skipped message="the profile caps tokens" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Requests with whole-context" time="0.000">
      <skipped message="the profile caps tokens" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Requests with reasoning-end" time="0.000">
      <skipped message="the model does not think before it answers" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Requests with other-model" time="0.000">
      <skipped message="the model has no adapter, and no workload names another model" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Requests with across-adapters" time="0.000">
      <skipped message="the model has no adapter" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="A cancel frees its slot (streamed, in decode, alone)" time="0.000">
      <skipped message="the run ended before this was tried; it needs a run that lasts longer (--duration)" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="A cancel frees its slot (not streamed, in decode, beside a neighbour)" time="0.000">
      <skipped message="the run ended before this was tried; it needs a run that lasts longer (--duration)" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="A cancel frees its slot (streamed, in prefill, alone)" time="0.000">
      <skipped message="the run ended before this was tried; it needs a run that lasts longer (--duration)" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="A cancel frees its slot (not streamed, in decode, alone)" time="0.000">
      <skipped message="the run ended before this was tried; it needs a run that lasts longer (--duration)" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="A cancel frees its slot (streamed, in decode, beside a neighbour)" time="0.000">
      <skipped message="the run ended before this was tried; it needs a run that lasts longer (--duration)" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="A cancel frees its slot (not streamed, in prefill, alone)" time="0.000">
      <skipped message="the run ended before this was tried; it needs a run that lasts longer (--duration)" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="A cancel frees its slot (streamed, in prefill, beside a neighbour)" time="0.000">
      <skipped message="the run ended before this was tried; it needs a run that lasts longer (--duration)" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="A cancel frees its slot (streamed, in decode, alone, through Messages)" time="0.000">
      <skipped message="the run ended before this was tried; it needs a run that lasts longer (--duration)" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="A cancel frees its slot (streamed, in decode, alone, through Responses)" time="0.000">
      <skipped message="the run ended before this was tried; it needs a run that lasts longer (--duration)" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="A cancel frees its slot (not streamed, in decode, alone, through Messages)" time="0.000">
      <skipped message="the run ended before this was tried; it needs a run that lasts longer (--duration)" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="A cancel frees its slot (not streamed, in decode, alone, through Responses)" time="0.000">
      <skipped message="the run ended before this was tried; it needs a run that lasts longer (--duration)" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="The server's log has no fatal line and no new traceback" time="0.000">
      <skipped message="loadchaos cannot see the server's log; set target.log, target.logs or target.launch" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Replies are computed rightly after a cache hit" time="0.000">
      <skipped message="the server reported no cache hit for any test request" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Replies are computed rightly after a cancel and retry" time="0.000">
      <skipped message="no test request was cancelled and sent again; that needs time, and chaos.cancel above 0" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Replies are computed rightly after a preemption" time="0.000">
      <skipped message="the server's preemption counter did not rise while a test request ran; hunt tries to make it" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="Replies are computed rightly after another adapter" time="0.000">
      <skipped message="the server lists no adapter of the model" />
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
