"""A corruption becomes a script that computes its own reference, and that noise does not satisfy."""

import subprocess
import sys
from random import Random

import pytest
from cli.in_process import invoke
from harness import errors, simulator
from msgspec.structs import replace

import loadchaos
from loadchaos.data.exchange import Choice, Exchange, Logprob, Reply, Row
from loadchaos.data.finding import Example, Finding, Reference, SentOp, Symptom
from loadchaos.data.op import Cue, Op
from loadchaos.judge.traffic import Traffic
from loadchaos.profile.load import load_profile
from loadchaos.shrink import odds
from loadchaos.shrink.comparison import Comparison
from loadchaos.shrink.search import Search


def body(text, salt=None, **fields):
    salted = {"cache_salt": salt} if salt else {}
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 8, "stream": True} | salted | fields


def visit(name, sent, end, text="Give the code.", salt=None, **fields):
    row = Row(f"1.{name}.a", 1, "", sent, sent, probe=bool(salt), end=end, outcome="completed", tokens=1)
    return SentOp(Op(body(text, salt), "a"), replace(row, **fields))


def answered(request, logprob):
    entry = Logprob("7", logprob, (Logprob("7", logprob),))
    return Exchange(request.op, request.row, Reply(choices={0: Choice("7", finish="length", logprobs=[entry])}))


WRONG, FIRST_TRY = visit("wrong", 200, 201, salt="s"), visit("try", 5, 5.4, salt="s", left="waiting")
NEIGHBOUR = visit("neighbour", 199.5, 203, "Tell a story. " * 20)


def comparison(shift=3.0):
    reference = Reference(answered(visit("ref", 0, 1, salt="cold"), -0.1), 0.5)
    example = Example(Symptom("corruption", "logprobs", "", "", ""), answered(WRONG, -0.1 - shift), reference)
    finding = Finding("F1", "corruption", "logprobs", "error", "", "", "", 201, 1, examples=[example])
    return Comparison(replace(finding, traffic=[FIRST_TRY, visit("far", 150, 151, "Hi."), NEIGHBOUR, WRONG]), "m")


def test_the_request_that_filled_the_cache_is_evidence_however_old():
    traffic = Traffic()
    for each in (FIRST_TRY, visit("other", 6, 7, salt="t"), NEIGHBOUR, WRONG):
        traffic.start(each)
        traffic.end(each.row)
    assert traffic.leading_to(201, since=111, culprit=WRONG.row.key, with_cache_fillers=True) == [
        FIRST_TRY,
        NEIGHBOUR,
        WRONG,
    ]


def test_the_reference_comes_first_with_a_cache_of_its_own_and_no_suspect_waits_idle():
    made = comparison()
    reference, cancelled, wrong = made.whole(made.suspects()[0])
    assert reference.body["cache_salt"] not in (cancelled.body["cache_salt"], wrong.body["cache_salt"])
    assert (cancelled.start, cancelled.leave) == (Cue("end", of=reference.name), Cue("sent", delay=0.4))
    assert (wrong.start.of, wrong.twin, wrong.expect.same) == (cancelled.name, reference.name, "logprobs")
    assert max(step.start.delay for steps in made.suspects() for step in steps) < 3


@pytest.mark.parametrize(("shift", "within"), [(0.6, 0.5), (3, 1.5), (30, 2.5)])
def test_the_limit_is_raised_towards_the_fault(shift, within):
    assert comparison(shift).steps[-1].expect.within == within


def test_the_search_leaves_the_bodies_of_the_witness_and_its_kin_alone():
    made = comparison()
    candidates, bodies = Search(made.suspects()[-2], made.is_frozen).candidates(), []
    with pytest.raises(StopIteration):
        candidate = next(candidates)
        while True:
            bodies += [step.body for step in candidate.steps if made.is_frozen(step)]
            candidate = candidates.send(len(candidate.steps) == 3)
    assert bodies and all(each == WRONG.op.body for each in bodies)


@pytest.mark.parametrize("noise", [0.0006, 0.003, 0.015])
def test_a_race_in_one_send_of_ten_is_told_from_noise(noise):
    rng, plan = Random(1), odds.to_catch(10, 100, noise)

    def reproduced(rate):
        return sum(sum(rng.random() < rate for _ in range(plan.sends)) >= plan.needed for _ in range(1000))

    assert plan.needed >= 2 and reproduced(noise) <= 10 and reproduced(0.1) >= 980


def test_a_wrong_cache_hit_shrinks_to_a_script_that_tells_it_from_noise(tmp_path):
    def asking(name, code, salt, **how):
        text = f"The code is {code}. " + "The river runs past the old mill. " * 20 + "Give the code."
        return {"name": name, "body": body(text, salt, temperature=0, logprobs=True, top_logprobs=5), **how}

    steps = [
        asking("alone", 1111, "cold"),
        asking("relative", 2222, "shared", start={"of": "alone"}),
        {"body": body("Tell a story."), "start": {"of": "relative"}},
        asking("wrong", 1111, "shared", start={"of": "relative"}),
        asking("again", 1111, "shared", start={"of": "wrong"}, twin="alone", expect={"same": "logprobs", "within": 1}),
    ]
    run, noisy = tmp_path / "run", ("--variant", "bf16-noise", "--step-ms", "0.5")

    def verdicts(sim):
        status = subprocess.run([sys.executable, "-I", "-S", run / "F1.py", sim.url], capture_output=True).returncode
        again = loadchaos.run(run / "F1.yaml", url=sim.url, sets=["probes=false"], out=sim.log.with_suffix(""))
        return status, again.verdict

    with simulator(tmp_path, "--fault", "hash-ignores-parent", *noisy) as sim:
        summary = loadchaos.run({"scripts": [{"steps": steps}], "probes": False}, url=sim.url, out=run)
        assert [each.code for each in errors(summary)] == ["corruption"]
        done = invoke("shrink", run, "--finding", "F1")
        assert done.returncode == 0, done.stderr
        assert len(load_profile(run / "F1.yaml").profile.scripts[0].steps) <= 4
        assert "past the limit" in (run / "F1.md").read_text()
        assert verdicts(sim) == (1, "fail")
    with simulator(tmp_path, *noisy) as sim:
        assert verdicts(sim) == (0, "pass")
        assert "recurred 0 of 1" in invoke("replay", run, "--finding", "F1", "--url", sim.url, "--times", 1).stdout
