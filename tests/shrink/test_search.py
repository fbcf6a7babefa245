"""The search, against faults that are plain predicates."""

import json

from apis.bodies import schema_format
from msgspec.structs import replace

from loadchaos.data.op import Cue, Op
from loadchaos.shrink.anonymize import without_hosts, without_prompts
from loadchaos.shrink.search import Search
from loadchaos.traffic.marker import marker
from loadchaos.traffic.schemas import constant, record


def step(number, leave=None, text="word " * 40, **fields):
    body = {"messages": [{"role": "system", "content": "be kind"}, {"role": "user", "content": text}], "max_tokens": 9}
    return Op(body | {"temperature": 0.5, "seed": number} | fields, f"r{number}", start=Cue(delay=number), leave=leave)


def shrunk(steps, fails):
    search, trials = Search(steps), 0
    candidates = search.candidates()
    try:
        candidate = next(candidates)
        while True:
            trials += 1
            candidate = candidates.send(fails(candidate.steps))
    except StopIteration:
        return search.best, trials


def test_three_hundred_requests_come_down_to_the_two_that_matter():
    steps = [step(n, Cue("sent", delay=1) if n % 3 == 0 else None) for n in range(300)]
    steps[200] = step(200, Cue("sent", delay=1), response_format={"type": "json_object"})

    def fails(steps):
        leaves = [at for at, each in enumerate(steps) if each.name == "r99" and each.leave]
        return bool(leaves) and any("response_format" in each.body for each in steps[leaves[0] :])

    (first, second), trials = shrunk(steps, fails)
    assert (first.start, bool(first.leave), second.leave) == (Cue(), True, None)
    assert (list(first.body), list(second.body)) == (
        ["messages", "max_tokens"],
        ["messages", "max_tokens", "response_format"],
    )
    assert len(first.body["messages"]) == 1
    assert trials < 80


def test_text_is_cut_to_near_its_threshold_and_keeps_its_marker():
    steps = [step(0, text="word " * 4000 + marker(1, 2))]
    (best,), _ = shrunk(steps, lambda steps: len(steps[0].body["messages"][-1]["content"]) > 5000)
    text = best.body["messages"][-1]["content"]
    assert 5000 < len(text) < 6500
    assert text.endswith(marker(1, 2))


def test_redaction_keeps_the_shape_and_none_of_the_words():
    call = {"function": {"name": "f", "arguments": '{"who": "Zebediah", "n": 1}'}}
    tool = {"function": {"name": "f", "description": "Zebediah's payroll"}}
    messages = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "user", "content": [{"type": "text", "text": "Zebediah 的工资"}]},
    ]
    body = without_prompts(Op({"messages": messages, "tools": [tool]})).body
    assert "Zebediah" not in str(body)
    assert json.loads(body["messages"][0]["tool_calls"][0]["function"]["arguments"]).keys() == {"who", "n"}
    assert not body["messages"][1]["content"][0]["text"].isascii()
    assert without_hosts(["gpu7.corp at 10.1.2.3, http://lb.corp:80/v1"], ["gpu7.corp"]) == [
        "HOST at HOST, http://HOST/v1"
    ]


def test_a_schema_keeps_only_the_property_that_matters():
    schema = record({"a": constant("x"), "b": record({"c": constant("y"), "d": constant("z")})})
    (best,), _ = shrunk([step(0, response_format=schema_format(schema))], lambda steps: "'y'" in str(steps[0].body))
    assert best.body["response_format"] == schema_format(record({"b": record({"c": constant("y")})}))


def test_a_fault_that_needs_forty_requests_in_a_row_keeps_forty_in_a_row():
    steps = [replace(step(n), start=Cue("end", of=f"r{n - 1}") if n else Cue()) for n in range(55)]
    best, _ = shrunk(steps, lambda steps: len(steps) >= 40)
    assert [each.start for each in best] == [Cue(), *(Cue("end", of=each.name) for each in best[:39])]


def test_a_request_that_others_were_tied_to_can_still_be_dropped():
    """While it runs by the clock, this race needs all four requests. Tied to events, it needs the first and third."""
    steps = [step(0, Cue("sent", delay=5), stream=True), *(step(number, stream=True) for number in (1, 2, 3))]

    def fails(steps):
        names, first = {each.name for each in steps}, steps[0]
        is_tied = first.leave and first.leave.of and all(each.start.of for each in steps[1:])
        return bool(first.leave) and {"r0", "r2"} <= names and (len(steps) == 4 or bool(is_tied))

    (first, second), _ = shrunk(steps, fails)
    assert (first.leave.of, second.start.of) == ("r2", "r0")
