"""Endings with which a hosted server says that it stopped a reply itself."""

import json

import pytest
from apis.replies import read

from loadchaos.checks.reply.verdict import judge
from loadchaos.data.baseline import Baseline, Feature
from loadchaos.data.op import Op

SCHEMA = {"type": "object", "required": ["code"]}
CUT = '{"co'


def through_messages(reason):
    body = {"messages": [], "max_tokens": 500, "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}}
    usage = {"input_tokens": 9, "output_tokens": 90}
    return Op(body, api="messages"), {"content": [{"type": "text", "text": CUT}], "stop_reason": reason, "usage": usage}


def through_responses(reason):
    body = {"input": "Hi.", "max_output_tokens": 500, "text": {"format": {"type": "json_schema", "schema": SCHEMA}}}
    output = [{"type": "message", "content": [{"type": "output_text", "text": CUT}]}]
    usage = {"input_tokens": 9, "output_tokens": 90, "total_tokens": 99}
    reply = {"status": "incomplete", "incomplete_details": {"reason": reason}, "output": output, "usage": usage}
    return Op(body, api="responses"), reply


@pytest.mark.parametrize(
    ("through", "reason", "code"),
    [
        (through_messages, "schema_enforcement_failed", "bad-json"),
        (through_messages, "compaction", "stream-cut"),
        (through_messages, "server_timeout", "stream-cut"),
        (through_responses, "reasoning_deadline_exceeded", "stream-cut"),
        (through_responses, "max_messages", "stream-cut"),
        (through_responses, "steered", "stream-cut"),
    ],
)
def test_such_an_ending_warns_and_tests_no_format(through, reason, code):
    op, document = through(reason)
    baseline = Baseline(api=op.api, features={"json_schema": Feature("enforced")})
    judgement = judge(read([json.dumps(document).encode()], op), baseline)
    assert [(each.code, each.cause, each.confidence) for each in judgement.symptoms] == [(code, reason, "hint")]
    assert (judgement.outcome, judgement.judged) == ("completed", False)
