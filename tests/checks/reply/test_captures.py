"""Replies recorded from real servers: their defects are flagged, and nothing else is."""

import json
import re
from fnmatch import fnmatch

import pytest
from apis.replies import captures, read

from loadchaos.apis import promises_of
from loadchaos.checks.reply.verdict import judge
from loadchaos.data.baseline import Baseline, Feature
from loadchaos.data.op import Expect, Op
from loadchaos.traffic.features import FEATURES as SPECS
from loadchaos.traffic.features import is_unsupported

OLD_LLAMA, LLAMA, TRANSFORMERS, VLLM = "llama.cpp-7700", "llama.cpp-9222", "transformers-5.27.1", "vllm-0.28.0"
ENFORCED = {
    OLD_LLAMA: "usage json_object json_schema tools tool_required stop n",
    LLAMA: "usage json_schema tools stop ignore_eos n",
    TRANSFORMERS: "usage stop",
    VLLM: "usage json_object json_schema tools tool_required tool_named strict stop ignore_eos n choice",
}
KILLED = {"kill.new_*_[16]*s": "server-error certain", "kill.*": "stream-cut certain"}
SYMPTOMS = {
    OLD_LLAMA: {
        "n2.stream": "protocol certain",
        # HTTP 200, then the error "Invalid diff: now finding less tool calls!"
        "tool_cut_multibyte_*_2?.stream": "server-error certain",
        "bad_json": "server-error hint",
        **KILLED,
    },
    LLAMA: {
        "*/json_schema_ignore_eos.*": "stream-cut certain",
        "own-template/bystander.stream": "stream-cut certain",
        "bad_json": "server-error hint",
        **KILLED,
    },
    # An empty reply is the model's doing unless a control says otherwise.
    TRANSFORMERS: {f"tool_{form}.nonstream": "degenerate control" for form in ("auto", "required", "named")} | KILLED,
    VLLM: {
        "json_*_ignore_eos.*": "server-error certain",
        "tool_cut_multibyte_[ar]*.stream": "bad-tool-call certain",
        "forced_auto_multibyte_cut.stream": "bad-tool-call certain",
        "choice-newline/3_*": "server-error certain",
        "kill.*": "server-error certain",
    },
}
"""By the first pattern that fits a capture's name."""
NOT_ENFORCED = {
    OLD_LLAMA: {"ignore_eos"},
    LLAMA: {"json_object", "tool_required", "tool_named"},
    TRANSFORMERS: {"json_object", "json_schema", "tool_required", "tool_named", "n", "ignore_eos"},
    VLLM: set(),
}
FEATURES = {name: name for name in ("json_object", "json_schema", "tool_required", "tool_named", "stop", "ignore_eos")}


def exchanges(server):
    for name, capture in captures(server).items():
        if capture["request"]["path"] == "/v1/chat/completions":
            body, invalid = capture["request"]["body"], name.startswith(("overlong", "unknown_model", "bad_"))
            op = Op(body if isinstance(body, dict) else {}, expect=Expect(invalid=invalid))
            ending = {"complete": "whole", "refused": "refused"}.get(capture["ended"], "cut")
            yield name, read([(capture["body"] or "").encode()], op, capture["status"] or 0, ending)


@pytest.mark.parametrize("server", ENFORCED)
def test_the_defects_are_flagged_and_nothing_else(server):
    baseline = Baseline(
        features={name: Feature("enforced") for name in ENFORCED[server].split()},
        habits={"counts-right"} if server == TRANSFORMERS else {"counts-right", "sends-done"},
        constraint_style="structured_outputs" if server == VLLM else "",
    )
    found, expected, used = {}, {}, set()
    for name, exchange in exchanges(server):
        if server == TRANSFORMERS and "ignore_eos" in name:
            continue  # It is refused at the baseline, and so never sent.
        found[name] = [f"{each.code} {each.confidence}" for each in judge(exchange, baseline).symptoms]
        patterns = [pattern for pattern in SYMPTOMS[server] if fnmatch(name, pattern)][:1]
        expected[name] = [SYMPTOMS[server][pattern] for pattern in patterns]
        used.update(patterns)
    assert found == expected
    assert used == set(SYMPTOMS[server])


@pytest.mark.parametrize("server", ENFORCED)
def test_features_that_are_not_enforced_are_seen(server):
    failing = set()
    for name, exchange in exchanges(server):
        subject = re.sub(r".*/|(_zeroshot|_prose|_cut)?\..*", "", name)
        if feature := (FEATURES | {"n2": "n"}).get(subject):
            error = exchange.reply.error
            if is_unsupported(error) if error else SPECS[feature].works(exchange) is False:
                failing.add(feature)
    assert failing == NOT_ENFORCED[server]


@pytest.mark.parametrize("server", ENFORCED)
def test_text_and_arguments_are_what_a_plain_reading_gives(server):
    compared = 0
    for name, exchange in exchanges(server):
        body = captures(server)[name]["body"]
        if exchange.row.status == 200 and exchange.ending == "whole":
            documents = re.findall(r"(?m)^data: (\{.*)", body) if promises_of(exchange.op).streamed else [body]
            parts = [part for document in documents for part in json.loads(document).get("choices", [])]
            for index, choice in exchange.reply.choices.items():
                said = [part.get("delta") or part.get("message") or {} for part in parts if part["index"] == index]
                calls = [call["function"] for each in said for call in each.get("tool_calls") or []]
                assert choice.content == "".join(each.get("content") or "" for each in said), name
                assert "".join(c.arguments for c in choice.calls) == "".join(c.get("arguments", "") for c in calls)
                compared += 1
    assert compared > 25
