"""Faults that need witnesses, deep traffic or a known answer. Each hunt ends at its first error."""

import pytest
from harness import assert_judged_alike, errors, run_on, slow_except

from loadchaos.sim.catalog import FAULTS
from loadchaos.store.database import read_record
from loadchaos.traffic.ingredients import INGREDIENTS

ALWAYS = {"plain", "streamed", "not-streamed", "logprobs", "ignore-eos", "long-output", "multibyte"}

QUIET = {
    "neighbour-temperature": (),
    "adapter-cache-mixup": ("other-model",),
    "stream-drops-reasoning": (),
    "forced-call-empty": ("tool-required", "tool-named"),
    "stream-prompt-count": ("twin",),
    "context-edge-hang": ("context-edge",),
    "wrong-block": (),
    "hash-ignores-parent": (),
    "poisoned-prefix": ("retry",),
    "shared-seed": ("seed",),
    "stale-after-preemption": ("overfill-cache",),
    "preemption-crash": ("overfill-cache",),
    "cancelled-prefills-leak": ("cancelled-prefills",),
    "control-token-leak": ("whole-context",),
    "overlong-session-500": ("session",),
    "long-reply-utf8": ("long-replies",),
    "salt-ignored": ("across-salts",),
    "swapped-pictures": ("image",),
    "swapped-stops": ("stop-string", "logit-bias"),
    **{name: ("tool-required",) * name.endswith("calls") for name in FAULTS if name.startswith("damaged-")},
}
"""Each fault, with the ingredients that its hunt gets besides the usual ones."""


def hunt(tmp_path, flags, ingredients, duration):
    exclude = sorted(INGREDIENTS.keys() - ALWAYS - set(ingredients))
    profile = {"extends": "hunt", "hunt": {"exclude": exclude, "stop_on_first": True}}
    return run_on(tmp_path, [*flags, "--step-ms", "2"], profile, duration=duration)


@pytest.mark.parametrize("name", slow_except(QUIET, "neighbour-temperature"))
def test_a_hunt_finds_it(name, tmp_path):
    fault = FAULTS[name]
    # Time for controls and for repeats of a deep round is a share of the duration, and these two need much of it.
    duration = "20m" if name in ("stale-after-preemption", "long-reply-utf8") else "8m"
    found = errors(hunt(tmp_path, ["--fault", name], QUIET[name], duration))
    assert found
    assert {each.code for each in found} <= {fault.code, *fault.also}
    assert_judged_alike(tmp_path / "run")


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["bf16-noise", "speculation", "reasoning", "no-logprobs", "unlike-replicas"])
def test_witnesses_leave_a_healthy_server_alone(variant, tmp_path):
    summary = hunt(tmp_path, ["--variant", variant], ("seed", "retry", "leave-decoding"), "30s")
    assert errors(summary) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "method"),
    [([], "score"), (["--variant", "sglang"], "score"), (["--variant", "no-scoring"], "resend")],
)
def test_a_healthy_load_is_verified_by_what_the_server_offers(flags, method, tmp_path):
    load = {"load": {"concurrency": 4}, "workloads": [{"kind": "chat", "max_tokens": 24}], "chaos": {"cancel": 0}}
    summary = run_on(tmp_path, [*flags, "--step-ms", "5"], load | {"verify": {"share": 1}}, duration="30s")
    verified = read_record(tmp_path / "run").run.verified
    assert errors(summary) == []
    assert verified.by_method[method] > verified.replies / 2 > 10
