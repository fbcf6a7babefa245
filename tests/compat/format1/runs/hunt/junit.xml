<?xml version="1.0" encoding="UTF-8"?>
<testsuites tests="11" failures="1" errors="0" time="5.984">
  <testsuite name="loadchaos hunt" timestamp="2026-12-26T09:04:04" tests="11" failures="1" errors="0" skipped="7" time="5.984">
    <properties>
      <property name="verdict" value="fail" />
      <property name="seed" value="1" />
      <property name="model" value="sim" />
      <property name="url" value="http://127.0.0.1:32885" />
    </properties>
    <testcase classname="loadchaos.run" name="reaches a verdict" time="5.984">
      <system-out>Result: 1 error in 41 requests over 6.0 s
Requests: 41 sent: 1 completed, 2 cancelled, 0 shed, 38 failed
Cancels: 1 while waiting for a non-streamed reply, 1 mid-stream
Throughput: 49 tokens/s, 0.72 completed requests/s, over 1.4 s of load
Output: 68 tokens (60 counted as chunks, where no usage came)
Probes: 54 requests of loadchaos's own, not counted above
Pairs: 100 of 946 pairs of ingredients were in flight together</system-out>
    </testcase>
    <testcase classname="loadchaos.findings" name="crash: gone" time="0.000">
      <failure type="crash" message="The server or its engine died">F1: The server or its engine died
Promised: The server lives through valid requests and clients that leave.
Seen: it stopped answering: connection refused
When: at 0:01, in round 1, with 3 requests in flight
Just before: the client of 1.2.a (plain) left mid-stream after 25 chunks (RST), 3.2 ms earlier; 1 other client left in the seconds before
Casualties: 38 requests
Replay: loadchaos replay runs/hunt --finding F1
Shrink: loadchaos shrink runs/hunt --finding F1</failure>
    </testcase>
    <testcase classname="loadchaos.exercised" name="clients that leave while waiting for a non-streamed reply: 1" time="0.000" />
    <testcase classname="loadchaos.exercised" name="clients that leave mid-stream: 1" time="0.000" />
    <testcase classname="loadchaos.not-tested" name="context-edge: the profile caps tokens" time="0.000">
      <skipped message="context-edge: the profile caps tokens" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="no-limit: the profile caps tokens" time="0.000">
      <skipped message="no-limit: the profile caps tokens" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="reasoning-end: the model does not think before it answers" time="0.000">
      <skipped message="reasoning-end: the model does not think before it answers" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="other-model: only one model is served" time="0.000">
      <skipped message="other-model: only one model is served" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="overlong: the profile caps tokens" time="0.000">
      <skipped message="overlong: the profile caps tokens" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="all that was planned after 6 s: the server was down" time="0.000">
      <skipped message="all that was planned after 6 s: the server was down" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="the server's log: set target.log or target.launch" time="0.000">
      <skipped message="the server's log: set target.log or target.launch" />
    </testcase>
  </testsuite>
</testsuites>
