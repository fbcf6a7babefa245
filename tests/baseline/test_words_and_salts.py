"""Forced words and salts, from the baseline to the finding, on small servers."""

import json

import pytest
from apis.replies import DONE, chunk, event
from drive.servers import run

SALTED = [{"ingredients": {"across-salts": 1}}]


def answer(request, words, finish="stop", **usage):
    usage = {"prompt_tokens": 5, "completion_tokens": len(words)} | usage
    if request.body.get("stream"):
        return request.reply(chunk(content="".join(words)) + chunk(finish) + event({"usage": usage}) + DONE)
    choice = {"message": {"content": "".join(words)}, "finish_reason": finish}
    return request.reply({"choices": [choice], "usage": usage})


def caching(*, knows_field, heeds_salt, counts_all=False):
    cache = set()

    def serve(request):
        salt, prompt = request.body.get("cache_salt", ""), json.dumps(request.body.get("messages"))
        if knows_field and not isinstance(salt, str):
            return request.refuse(400, "cache_salt: Input should be a valid string")
        key, tokens = (heeds_salt and salt, prompt), len(prompt.split())
        cached = tokens - 1 if key in cache or counts_all else 0
        cache.add(key)
        return answer(request, ["Yes"], prompt_tokens=tokens, prompt_tokens_details={"cached_tokens": cached})

    return serve


def causes(summary):
    return [(finding.code, finding.severity) for finding in summary.findings]


@pytest.mark.parametrize(
    ("habits", "support", "found"),
    [
        ({"knows_field": True, "heeds_salt": True}, "enforced", []),
        ({"knows_field": False, "heeds_salt": True}, "enforced", []),
        ({"knows_field": False, "heeds_salt": False}, "accepted", []),
        ({"knows_field": True, "heeds_salt": True, "counts_all": True}, "accepted", []),
        ({"knows_field": True, "heeds_salt": False}, "enforced", [("cross-talk", "error")]),
    ],
)
def test_only_a_server_that_promises_salts_is_held_to_them(learn, habits, support, found):
    summary, baseline, _ = learn(caching(**habits), workloads=SALTED)
    assert (baseline.features["cache_salt"].support, causes(summary)) == (support, found)


def test_a_second_run_with_the_same_seed_meets_no_salt_of_the_first(serve, tmp_path):
    gate = caching(knows_field=True, heeds_salt=True)
    server = serve(gate=lambda request: request.method == "POST" and gate(request))
    for name in ("one", "two"):
        summary = run(server.url, tmp_path / name, probes=True, seed=1, workloads=SALTED, load={"requests": 4})
        assert causes(summary) == []
        assert not [line for line in summary.untested if "across salts" in line]


def test_several_words_are_learned_and_a_drift_to_another_is_cross_talk(learn):
    def serve(request):
        if not request.body.get("logit_bias"):
            return answer(request, ["Yes"])
        (token,) = request.body["logit_bias"]
        words = ["," if token == "22360" else f" w{token}"] * request.body["max_tokens"]
        if request.is_load:
            words[-1] = " w24242"
        return answer(request, words, "length")

    summary, baseline, _ = learn(serve, workloads=[{"ingredients": {"logit-bias": 1}}])
    assert len(baseline.forced_words) == 8
    assert all(word == f" w{token}" for token, word in baseline.forced_words.items())
    assert causes(summary) == [("cross-talk", "error")]


@pytest.mark.parametrize(("lengths", "severity"), [([20, 20, 20, 20], "warning"), ([60, 20, 20, 20], "error")])
def test_an_early_length_is_an_error_unless_a_cap_explains_it(learn, lengths, severity):
    def serve(request):
        limit = request.body["max_tokens"]
        count = lengths.pop(0) if request.is_load and lengths else min(limit, 20)
        return answer(request, [f" w{number}" for number in range(count)], "length")

    keys = {"load": {"requests": 4, "concurrency": 1}, "target": {"context": 4096}}
    summary, _, _ = learn(serve, workloads=[{"max_tokens": 60}], **keys)
    assert causes(summary) == [("protocol", severity)]
