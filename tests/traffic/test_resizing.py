"""A size that a profile states is never changed in silence."""

import pytest

from loadchaos.data.baseline import Baseline
from loadchaos.profile.load import load_profile
from loadchaos.traffic.fit import fit_workloads

SMALL = Baseline("m", context=4096)
SESSION = {"kind": "session", "prefix_tokens": 20_000}


def lines(workload, baseline=SMALL, **profile):
    return fit_workloads(load_profile({"workloads": [workload], **profile}, need_url=False).profile, baseline)[1]


@pytest.mark.parametrize(
    ("workload", "baseline", "words"),
    [
        (SESSION, SMALL, ["20,000", "`prefix_tokens` is cut to 1,848"]),
        (SESSION, Baseline("m", context=32_768, kv_tokens=4096), ["20,000", "KV cache", "1,848"]),
        (SESSION, Baseline("m"), ["20,000", "target.context"]),
        ({"prefix_tokens": 20_000, "ingredients": {"shared-prefix": 1}}, SMALL, ["20,000", "1,848"]),
        ({"max_tokens": 8000}, SMALL, ["8,000", "`max_tokens` is cut"]),
        ({"sweep": {"over": "max_tokens", "start": 1, "stop": 9000, "step": 100}}, SMALL, ["9,000"]),
    ],
)
def test_what_was_asked_and_what_is_sent_are_named(workload, baseline, words):
    (line,) = lines(workload, baseline)
    assert all(word in line for word in words), line


def test_a_sweep_that_is_thinned_short_of_its_end_says_so():
    sweep = {"sweep": {"over": "prompt_tokens", "start": 1, "stop": 500_000, "step": 1000}}
    (line,) = lines(sweep, Baseline("m", context=1_000_000), load={"requests": 20})
    assert line.startswith("prompts over 60,001 tokens")


def test_sizes_that_fit_get_no_line():
    assert lines({"kind": "session", "prefix_tokens": 2000, "max_tokens": 500}) == []
