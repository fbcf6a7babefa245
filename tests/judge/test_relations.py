"""`expect.same` and the standalone script come to one verdict on the same two responses."""

import ast
import inspect
import json
import subprocess
import sys
from collections import Counter
from typing import get_args

import pytest
from apis.replies import read
from checks.reply.test_replies import BASELINE
from msgspec.structs import replace

from loadchaos.apis import promises_of
from loadchaos.apis.logprobs import MAX_LOGPROBS
from loadchaos.checks.reply import sameness
from loadchaos.checks.reply.case import Case
from loadchaos.data.finding import Finding
from loadchaos.data.op import Expect, Op, Same
from loadchaos.judge.deviation import output_of
from loadchaos.judge.relations import RELATIONS
from loadchaos.shrink import standalone
from loadchaos.shrink.assertion import assertion_of
from loadchaos.shrink.script_source import script_for

BODY = {"messages": [{"role": "user", "content": "The code is 4821. Give the code."}], "max_tokens": 500}
WITHIN = 1.0
THOUGHT = ("I", " must", " think", " about", " this", "")
BROKEN, HOLDS, UNTOLD = "broken", "holds", "untold"


def response(*tokens, text=None, shift=0.0, listed=slice(None), thought=(), finish="stop", calls=(), usage=True):
    """A whole reply's body. `x` is an unlikely token everywhere, and `listed` is the part that has logprobs."""
    entries = []
    for token in (*thought, *tokens):
        top = [{"token": "4821" if token == "x" else token, "logprob": -0.01 - shift}, {"token": "x", "logprob": -9}]
        entries.append(top[token == "x"] | {"top_logprobs": top})
    message = {"content": "".join(tokens) if text is None else text, "reasoning": "".join(thought)}
    message["tool_calls"] = [{"id": "c", "function": {"name": name, "arguments": "{}"}} for name in calls]
    choice = {"index": 0, "message": message, "finish_reason": finish, "logprobs": {"content": entries[listed]}}
    counts = {"prompt_tokens": 9, "completion_tokens": len(entries), "total_tokens": 9 + len(entries)}
    return json.dumps({"id": "r", "choices": [choice], "usage": counts if usage else None}).encode()


def plain(*tokens, **how):
    return response(*tokens, listed=slice(0), **how)


RIGHT, WORDS = response("4821"), [f" w{number}" for number in range(200)]
CASES = [
    ("logprobs", RIGHT, response("4821", shift=1.5), BROKEN),
    ("logprobs", RIGHT, response("4821", shift=0.9), HOLDS),
    ("logprobs", RIGHT, plain("4821"), UNTOLD),
    ("logprobs", response("4821", thought=THOUGHT), response("9999", thought=THOUGHT), BROKEN),
    ("logprobs", response("4821", thought=THOUGHT), response("4821", thought=THOUGHT, listed=slice(-1, None)), UNTOLD),
    # With the first tokens left out, the lists would be lined up wrongly.
    ("logprobs", response(*WORDS[:9]), response(*WORDS[:9], listed=slice(3, None)), UNTOLD),
    # The difference comes after the last logprob that is kept.
    ("logprobs", response(*WORDS, "4821"), response(*WORDS, "9999"), HOLDS),
    ("sampling", RIGHT, response("x"), BROKEN),
    ("sampling", RIGHT, RIGHT, HOLDS),
    ("sampling", response("x"), response("x"), UNTOLD),
    ("penalties", RIGHT, response("x"), BROKEN),
    ("penalties", RIGHT, RIGHT, HOLDS),
    ("penalties", RIGHT, plain("x"), UNTOLD),
    ("length", plain(*WORDS[:9], finish="length"), plain(*WORDS[:6], finish="length"), BROKEN),
    ("length", plain(*WORDS[:9], finish="length"), plain(*WORDS[:7], finish="length"), HOLDS),
    ("length", plain(*WORDS[:9], finish="length"), plain("a", finish="length", usage=False), UNTOLD),
    ("detokenizer", RIGHT, response("4821", text="48 21"), BROKEN),
    ("detokenizer", RIGHT, RIGHT, HOLDS),
    ("detokenizer", RIGHT, response("x"), UNTOLD),
    ("detokenizer", plain(*WORDS[:9]), plain(*WORDS[:9], text="".join(WORDS[:3] + WORDS[6:9])), BROKEN),
    ("ending", RIGHT, response("4821", finish="length"), BROKEN),
    ("ending", RIGHT, RIGHT, HOLDS),
    ("ending", RIGHT, response("x", finish="length"), UNTOLD),
    ("usage", plain("4821"), plain(*"4821"), BROKEN),
    ("usage", plain("4821"), plain("48", "21"), HOLDS),
    ("usage", plain("4821"), plain(*"4821", usage=False), UNTOLD),
    ("stream", plain("4821"), plain("4899"), BROKEN),
    ("stream", plain("48 21"), plain("48\n21"), HOLDS),
    ("stream", plain(), plain(), UNTOLD),
    ("facts", plain("4821"), plain("4899"), BROKEN),
    ("facts", plain("4821"), plain("It is ", "4821"), HOLDS),
    ("facts", plain("9999"), plain("4899"), UNTOLD),
    ("facts", plain("4821", thought=THOUGHT), plain(thought=THOUGHT, finish="length"), UNTOLD),
    ("seed", RIGHT, response("x"), BROKEN),
    ("seed", RIGHT, RIGHT, HOLDS),
    ("seed", RIGHT, response("x", shift=0.3), UNTOLD),
    ("text", plain("4821"), plain("It is ", "4821"), BROKEN),
    ("text", plain("4821"), plain(" 4821\n"), HOLDS),
    ("text", plain(), plain("4821"), UNTOLD),
]


def expecting(same):
    return Expect(same=same, within=WITHIN if same == "logprobs" else 0)


def exchange_of(body, same=""):
    exchange = read([body], Op(BODY, expect=expecting(same)))
    usage = exchange.reply.usage
    counts = {"tokens": usage.completion_tokens, "prompt_tokens": usage.prompt_tokens} if usage else {"estimated": True}
    return replace(exchange, row=replace(exchange.row, outcome="completed", **counts))


def by_expect_same(same, reference, reply):
    (check,) = sameness.checks
    exchange = exchange_of(reply, same)
    case = Case(exchange, promises_of(exchange.op), BASELINE, "completed", [], [], exchange_of(reference))
    symptoms = check.function(case)
    if symptoms is None:
        return None
    return symptoms[0].seen if symptoms else ""


def script_of(same):
    step = Op(BODY, "B", twin="A", expect=expecting(same))
    finding = Finding("F1", "corruption", same, "error", "", "", "", 0, 1)
    return script_for({"steps": [], "assertion": assertion_of(finding, [step], BASELINE, 0)})


def by_the_script(same, reference, reply):
    """The script as it is handed out, run where loadchaos cannot be imported."""
    driver = f"""
replies = Reply(), Reply()
for body, reply in zip({(reference, reply)!r}, replies):
    read_document(body, reply)
print(json.dumps(deviation(*replies, {BODY!r}, CASE["assertion"])))
"""
    source = script_of(same).replace("    sys.exit(main())", "    pass") + driver
    done = subprocess.run([sys.executable, "-I", "-S", "-"], input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize(("same", "reference", "reply", "verdict"), CASES, ids=[f"{c[0]}-{c[3]}" for c in CASES])
def test_both_see_the_same(same, reference, reply, verdict):
    seen = by_expect_same(same, reference, reply)
    assert {None: UNTOLD, "": HOLDS}.get(seen, BROKEN) == verdict
    assert by_the_script(same, reference, reply) == seen


def test_each_relation_is_offered_to_scripts_and_has_a_case_of_each_verdict():
    assert set(get_args(Same)) == {"", *RELATIONS}
    for name in RELATIONS:
        assert {verdict for same, _, _, verdict in CASES if same == name} == {BROKEN, HOLDS, UNTOLD}


@pytest.mark.parametrize("body", [response("4821", thought=THOUGHT, calls=["save"]), response(*WORDS, finish="length")])
def test_the_script_gives_a_relation_the_same_whole_reply(body):
    reply = standalone.Reply()
    standalone.read_document(body, reply)
    assert standalone.output_of(reply, MAX_LOGPROBS) == output_of(exchange_of(body))


@pytest.mark.parametrize("same", RELATIONS)
def test_a_script_holds_the_source_of_its_own_relation_alone(same):
    source = script_of(same)
    needed = [same, "text"] if same == "stream" else [same]
    assert [name for name, entry in RELATIONS.items() if inspect.getsource(entry.compare) in source] == needed


@pytest.mark.parametrize("same", RELATIONS)
def test_no_copy_hides_a_name_of_the_script_or_needs_a_newer_python(same):
    source = script_for({"steps": [{"api": "messages"}], "upstream": {}, "assertion": {"same": same}})
    names = Counter()
    for statement in ast.parse(source, feature_version=(3, 9)).body:
        if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            names[statement.name] += 1
        elif isinstance(statement, ast.Assign | ast.AnnAssign):
            targets = [statement.target] if isinstance(statement, ast.AnnAssign) else statement.targets
            names.update(node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name))
    assert [name for name, count in names.items() if count > 1] == []
