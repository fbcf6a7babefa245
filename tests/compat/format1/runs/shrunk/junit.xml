<?xml version="1.0" encoding="UTF-8"?>
<testsuites tests="4" failures="1" errors="0" time="0.625">
  <testsuite name="loadchaos smoke" timestamp="2026-12-26T09:03:48" tests="4" failures="1" errors="0" skipped="2" time="0.625">
    <properties>
      <property name="verdict" value="fail" />
      <property name="seed" value="1" />
      <property name="model" value="sim" />
      <property name="url" value="http://127.0.0.1:45805" />
    </properties>
    <testcase classname="loadchaos.run" name="reaches a verdict" time="0.625">
      <system-out>Result: 1 error in 6 requests over 0.6 s
Requests: 6 sent: 6 completed, 0 cancelled, 0 shed, 0 failed
Throughput: 1,199 tokens/s, 75 completed requests/s, over 0.1 s of load
Output: 96 tokens (96 counted as chunks, where no usage came)
Probes: 9 requests of loadchaos's own, not counted above</system-out>
    </testcase>
    <testcase classname="loadchaos.findings" name="protocol: choice-unfinished" time="0.000">
      <failure type="protocol" message="A choice never ended">F1: A choice never ended
Promised: Each choice ends with a finish reason.
Seen: of choices [0, 1], only [0] got one
When: at 0:00, in round 1, with 4 requests in flight
How often: 6 of 6 requests: 100% (95% interval 61% to 100%)
In common: streamed
Shrunk to: 1 request and 0 cancels; reproduced 10 of 10
Replay: loadchaos replay runs/shrunk --finding F1
Shrink: loadchaos shrink runs/shrunk --finding F1</failure>
    </testcase>
    <testcase classname="loadchaos.not-tested" name="clients that leave: chaos.cancel is 0" time="0.000">
      <skipped message="clients that leave: chaos.cancel is 0" />
    </testcase>
    <testcase classname="loadchaos.not-tested" name="the server's log: set target.log or target.launch" time="0.000">
      <skipped message="the server's log: set target.log or target.launch" />
    </testcase>
  </testsuite>
</testsuites>
