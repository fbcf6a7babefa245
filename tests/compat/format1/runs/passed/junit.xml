<?xml version="1.0" encoding="UTF-8"?>
<testsuites tests="14" failures="0" errors="0" time="2.886">
  <testsuite name="loadchaos smoke" timestamp="2026-12-26T09:03:42" tests="14" failures="0" errors="0" skipped="1" time="2.886">
    <properties>
      <property name="verdict" value="pass" />
      <property name="seed" value="1" />
      <property name="model" value="sim" />
      <property name="url" value="http://127.0.0.1:46785" />
    </properties>
    <testcase classname="loadchaos.run" name="reaches a verdict" time="2.886">
      <system-out>Result: No findings in 30 requests over 2.9 s
Requests: 30 sent: 26 completed, 4 cancelled, 0 shed, 0 failed
Cancels: 2 mid-stream, 2 before the first token
Throughput: 2,181 tokens/s, 62.3 completed requests/s, over 0.4 s of load
Output: 910 tokens (23 counted as chunks, where no usage came)
Probes: 42 requests of loadchaos's own, not counted above</system-out>
    </testcase>
    <testcase classname="loadchaos.exercised" name="release after a cancel: streamed, in decode, alone" time="0.000" />
    <testcase classname="loadchaos.exercised" name="release after a cancel: not streamed, in decode, beside a neighbour" time="0.000" />
    <testcase classname="loadchaos.exercised" name="release after a cancel: streamed, in prefill, alone" time="0.000" />
    <testcase classname="loadchaos.exercised" name="release after a cancel: not streamed, in decode, alone" time="0.000" />
    <testcase classname="loadchaos.exercised" name="release after a cancel: streamed, in decode, beside a neighbour" time="0.000" />
    <testcase classname="loadchaos.exercised" name="release after a cancel: not streamed, in prefill, alone" time="0.000" />
    <testcase classname="loadchaos.exercised" name="release after a cancel: streamed, in prefill, beside a neighbour" time="0.000" />
    <testcase classname="loadchaos.exercised" name="tools: 6 of 7 replies judged" time="0.000" />
    <testcase classname="loadchaos.exercised" name="chat: 17 of 20 replies judged" time="0.000" />
    <testcase classname="loadchaos.exercised" name="structured: 3 of 3 replies judged" time="0.000" />
    <testcase classname="loadchaos.exercised" name="clients that leave before the first token: 2" time="0.000" />
    <testcase classname="loadchaos.exercised" name="clients that leave mid-stream: 2" time="0.000" />
    <testcase classname="loadchaos.not-tested" name="the server's log: set target.log or target.launch" time="0.000">
      <skipped message="the server's log: set target.log or target.launch" />
    </testcase>
  </testsuite>
</testsuites>
