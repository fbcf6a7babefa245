"""Two faults that both move logprobs are told apart by what they need, and one fault is the same in every run."""

from random import Random

from checks.computation.computed import PROMPTS, prepared, reply, settled, witnessed
from judge.histories import feed
from msgspec.structs import replace

from loadchaos.judge.identity import likeness


def finding_of(strikes, seed):
    """Of a run in which the fault hits the witnesses for which `strikes(manner, chance)` holds."""
    rng, judge = Random(seed), prepared()
    for _ in range(2):
        for _ in range(60):
            manner = rng.choice(("warm", "warm", "cold", "retry", "adapter"))
            made = reply(3 if strikes(manner, rng.random()) else 0.1, cached_tokens=0 if manner == "cold" else 90)
            feed(judge, witnessed(rng.randrange(PROMPTS), made, manner=manner))
        settled(judge)
    (finding,) = judge.findings()
    return finding


FAULTS = {
    "a race": lambda manner, chance: chance < 0.15,
    "a mix-up of adapters": lambda manner, chance: manner == "adapter",
    "a cancelled prefill": lambda manner, chance: manner == "retry" and chance < 0.7,
}


def test_runs_agree_exactly_when_they_have_one_fault():
    runs = [(name, finding_of(strikes, seed)) for name, strikes in FAULTS.items() for seed in range(4)]
    for name, finding in runs:
        for other_name, other in runs:
            assert likeness(finding, other) == ("same" if name == other_name else "different")


def test_a_wrong_fact_may_be_the_fault_that_another_run_saw_in_logprobs():
    finding = finding_of(FAULTS["a race"], 0)
    assert likeness(finding, replace(finding, cause="facts")) == "unknown"
    assert likeness(finding, replace(finding, cause="sampling")) == "different"
