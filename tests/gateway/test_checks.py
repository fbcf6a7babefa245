"""Literal exchanges through a gateway, and the ops that are planned for one."""

import pytest
from msgspec import convert
from msgspec.structs import replace

from loadchaos import apis
from loadchaos.apis import chat_upstream
from loadchaos.apis.chat_upstream import said
from loadchaos.campaigns.exchanges import judge_reply as judge
from loadchaos.data.baseline import Baseline, Feature
from loadchaos.data.errors import UsageError
from loadchaos.data.exchange import Choice, Exchange, Refusal, Reply, Row
from loadchaos.data.op import Op
from loadchaos.data.profile import Profile, Script
from loadchaos.data.redact import Redactor
from loadchaos.data.upstream import Answer, Attempt, Delta, Failure
from loadchaos.gateway import plan
from loadchaos.gateway.cases import CASES
from loadchaos.gateway.request import differences
from loadchaos.profile.load import load_profile
from loadchaos.profile.write import dump_profile
from loadchaos.traffic.marker import PLACEHOLDER, markers_in
from loadchaos.traffic.recipe import first_recipe

PROFILE = convert({"mode": "gateway", "upstream": {"port": 9100}}, Profile)
BASELINE = Baseline(model="m", features={api: Feature("enforced") for api in apis.CONVERSING})
QUESTION = {"role": "user", "content": f"Say {PLACEHOLDER}."}
BODY = {"messages": [QUESTION], "stream": True, "max_tokens": 99}
ANSWER = Answer([Delta("One"), Delta(" two")])


def planned(*entries):
    round = plan.Planned("cases", list(entries), PROFILE.load)
    recipe = plan.recipe_of(first_recipe(PROFILE, BASELINE), round, 1)
    return [plan.op(recipe, index) for index in range(len(entries))]


EVERY_CASE = plan.sweep(PROFILE, BASELINE, "request", "reply", "cancel", "failure")


def test_a_request_means_the_same_in_each_api_as_in_chat():
    for name, api, streamed in EVERY_CASE:
        (sent,), (as_chat,) = planned((name, api, streamed)), planned((name, "chat", streamed))
        assert list(differences(sent, as_chat)) == [], (name, api)
        is_bare = as_chat.body.keys() <= {"model", "messages", "max_tokens", "stream", "stream_options"}
        if CASES[name].family == "request" or not is_bare:
            (plain,) = planned(("plain", "chat", streamed))
            assert list(differences(sent, plain)) != [], (name, api)


def test_the_upstreams_bytes_decode_to_its_answer():
    replies = [each for each in EVERY_CASE if each[1] == "chat" and CASES[each[0]].family == "reply"]
    ops = planned(*replies)
    for op in [*ops, *(replace(op, body=op.body | {"logprobs": True}) for op in ops)]:
        promises = apis.promises_of(op)
        decoder = apis.decoder_for("chat", streamed=promises.streamed, token_limit=promises.max_tokens)
        for write in chat_upstream.response(op.upstream, op.body, None, "1").writes:
            decoder.feed(write.data)
        reply, meant = decoder.finish(intact=True), said(op.upstream, promises.choices, with_logprobs=promises.logprobs)
        for index, choice in reply.choices.items():
            # A decoder keeps the first logprobs only, their alternatives too, and a summary of all.
            choice.scores = None
            choice.logprobs = [replace(each, top=()) for each in choice.logprobs]
            del meant.choices[index].logprobs[len(choice.logprobs) :]
        assert (reply.choices, reply.usage, reply.flaws) == (meant.choices, meant.usage, []), op.tags


def test_every_case_can_be_written_as_a_script_and_read_back(tmp_path):
    ops = planned(*(each for each in EVERY_CASE if each[1:] == ("chat", True)))
    steps = [replace(op, name=f"s{number}") for number, op in enumerate(ops)]
    profile = replace(PROFILE, mode="load", scripts=[Script(steps, "all")])
    (tmp_path / "all.yaml").write_text(dump_profile(profile, Redactor({})), encoding="utf-8")
    for read, step in zip(
        load_profile(tmp_path / "all.yaml", need_url=False).profile.scripts[0].steps, steps, strict=True
    ):
        assert read == step


def test_each_send_has_a_new_marker_even_if_the_prompt_had_none():
    op = Op({"messages": [{"role": "user", "content": "Hello."}]}, upstream=Answer([Delta(PLACEHOLDER)]))
    (one, first), (_, second) = plan.with_fresh_marker(op), plan.with_fresh_marker(op)
    assert first != second
    assert markers_in(str(one.body)) == [first] == [one.upstream.deltas[0].content]


TOOL = {"name": "f", "parameters": {"type": "object", "properties": {"b": {}, "a": {}}}}
SORTED = {"name": "f", "parameters": {"properties": {"a": {}, "b": {}}, "type": "object"}}
SYSTEM, HELLO = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello."}


@pytest.mark.parametrize(
    ("sent", "got", "expected"),
    [
        ({"temperature": 0.3}, {"temperature": 0.30000001192092896, "model": "other", "top_p": 1}, []),
        ({"temperature": 0}, {}, [("request temperature", "certain")]),
        ({"seed": 2**53 + 1}, {"seed": 2.0**53}, [("request seed", "certain")]),
        ({"max_tokens": 5}, {"max_tokens": 4}, [("request max_tokens", "certain")]),
        ({"stop": "a"}, {"stop": ["a"]}, []),
        ({}, {"presence_penalty": 0, "top_k": -1, "n": 1, "stop": [], "user": "x", "tool_choice": "none"}, []),
        ({}, {"frequency_penalty": 0.5}, [("request frequency_penalty added", "certain")]),
        ({}, {"temperature": 0}, [("request temperature added", "certain")]),
        ({}, {"seed": 0}, [("request seed added", "certain")]),
        ({}, {"stop": "\n"}, [("request stop added", "certain")]),
        ({}, {"min_tokens": 9}, [("request min_tokens added", "certain")]),
        ({}, {"response_format": {"type": "json_object"}}, [("request response_format added", "certain")]),
        ({"logit_bias": {"1": 2}}, {"logit_bias": {"1": 2, "5": -100}}, [("request logit_bias", "certain")]),
        ({"top_k": 5}, {}, [("request top_k", "hint")]),
        ({"top_k": 5}, {"top_k": 6}, [("request top_k", "certain")]),
        ({"tools": [{"function": TOOL}]}, {}, [("request tools", "certain")]),
        (
            {"tools": [{"function": TOOL}]},
            {"tools": [{"function": SORTED}]},
            [("request tools.parameters order", "hint")],
        ),
        ({"messages": [SYSTEM, HELLO]}, {"messages": [SYSTEM | {"role": "developer"}, HELLO]}, []),
        ({"messages": [HELLO, HELLO]}, {"messages": [HELLO | {"content": "Hello.\n\nHello."}]}, []),
        ({"messages": [HELLO]}, {"messages": [HELLO | {"content": [{"type": "text", "text": "Hello."}]}]}, []),
        ({"messages": [SYSTEM, HELLO]}, {"messages": [HELLO, SYSTEM]}, [("request messages", "certain")]),
        ({"messages": [HELLO]}, {"messages": [SYSTEM, HELLO]}, [("request messages added system", "hint")]),
        ({"messages": [HELLO]}, {"messages": [HELLO, HELLO]}, [("request messages added user", "certain")]),
    ],
)
def test_what_counts_as_a_changed_request(sent, got, expected):
    assert [(each.cause, each.confidence) for each in differences(Op(BODY | sent), Op(BODY | got))] == expected


def test_a_renamed_setting_is_shown_under_its_new_name():
    (symptom,) = differences(Op(BODY | {"stop": ["b", "a"]}), Op(BODY | {"stop_sequences": ["b", "a"]}))
    assert symptom.title == "The gateway renames stop to stop_sequences in a request"
    assert symptom.seen.endswith('the upstream got no stop, but {"stop_sequences": ["b", "a"]}')


def through(reply, *attempts, failure=None, status=200, ending="whole", left="", body=BODY):
    op = Op(body, upstream=replace(ANSWER, failure=failure))
    row = Row("1.1.a", 1, "w", 0, 0, end=1, status=status, left=left)
    tries = tuple(replace(each, body=body, end=each.end or each.at + 0.01) for each in attempts)
    judgement = judge(Exchange(op, row, reply, ending, attempts=tries), Baseline())
    return judgement.outcome, [(each.code, each.cause, each.confidence) for each in judgement.symptoms]


def text(content="One two", finish="stop", **fields):
    return Reply(choices={0: Choice(content, finish=finish)}, **fields)


ANSWERED, FAILED = Attempt(0.5, ending="ended", deltas=2), Attempt(0, fails=True, ending="ended")
CUT = replace(FAILED, deltas=1)


def test_a_failure_must_show_but_may_take_any_form():
    reset, close = Failure("reset", 1), Failure("close", 1)
    assert through(text("One", None), CUT, failure=reset, ending="cut") == ("completed", [])
    assert through(text("One", None, error=Refusal("broke")), CUT, failure=reset) == ("completed", [])
    assert through(text("One", "error"), CUT, failure=reset) == ("completed", [])
    assert through(text("One", None), CUT, failure=close) == ("completed", [])
    assert through(text("One", None), CUT, failure=reset)[1] == [("altered", "hidden reset", "hint")]
    assert through(text("One", None, done=True), CUT, failure=reset)[1] == [("altered", "hidden reset", "certain")]
    assert through(text("One", "length"), CUT, failure=close)[1] == [("altered", "hidden close", "certain")]


def test_retries_are_a_fault_only_after_output_or_past_five():
    once, refused = Failure(times=1), Reply(error=Refusal("failed", 500))
    assert through(text(), FAILED, ANSWERED, failure=once) == ("completed", [])
    assert through(refused, *[FAILED] * 5, failure=Failure(), status=500) == ("completed", [])
    assert through(refused, *[FAILED] * 6, failure=Failure(), status=500)[1] == [("duplicated", "retries", "certain")]
    assert through(text("OneOne two"), CUT, ANSWERED, failure=once)[1] == [("duplicated", "after output", "certain")]
    assert through(text(), ANSWERED, ANSWERED)[1] == [("duplicated", "after output", "certain")]


def test_a_copy_for_another_replica_may_be_a_mirror():
    assert through(text(), ANSWERED, replace(ANSWERED, replica=1))[1] == [("duplicated", "mirrored", "hint")]
    retried = through(text("OneOne two"), CUT, replace(ANSWERED, replica=1), failure=Failure(times=1))
    assert retried[1] == [("duplicated", "after output", "certain")]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (f"Sure: {PLACEHOLDER}", ("fallback", "hint")),
        (PLACEHOLDER, ("fallback", "hint")),
        ("Please try later.", ("replaced", "hint")),
        ("Error: A scripted failure.", ("hidden status", "certain")),
        ("", ("hidden status", "certain")),
    ],
)
def test_an_answer_from_another_server_is_no_hidden_failure(content, expected):
    assert through(text(content), FAILED, failure=Failure())[1] == [("altered", *expected)]


def test_a_cancel_must_reach_the_upstream():
    leaving = {"ending": "left", "left": "stream"}
    assert through(text("One", None), Attempt(0, ending="left", end=2), **leaving) == ("cancelled", [])
    assert through(text("One", None), Attempt(0, end=1.2), **leaving) == ("cancelled", [])
    assert through(text("One", None), Attempt(0, end=6.1), **leaving)[1] == [("orphan", "upstream stream", "certain")]


def test_an_error_of_the_gateways_own_is_shedding_only_if_the_upstream_never_answered():
    busy = Reply(error=Refusal("busy", 503))
    assert through(busy, status=503) == ("shed", [])
    assert through(busy, ANSWERED, status=503) == ("failed", [("server-error", "answered HTTP 503: busy", "certain")])


@pytest.mark.parametrize(
    ("profile", "words"),
    [
        ({"mode": "gateway"}, "name the port that the gateway forwards to"),
        ({"upstream": {"port": 9100}}, "use the `gateway` profile"),
        ({"extends": "gateway", "workers": 2}, "one worker plays both ends"),
        ({"extends": "gateway", "load": {"rate": 5}}, "plans its own rounds"),
        ({"extends": "gateway", "upstream": {"exclude": ["outages"]}}, "outage"),
    ],
)
def test_mistakes_in_a_gateways_profile(profile, words):
    with pytest.raises(UsageError, match=words):
        load_profile(profile, need_url=False)
