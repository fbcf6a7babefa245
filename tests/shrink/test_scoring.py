"""A reply that only its scores show to be wrong is replayed and shrunk by a step that scores it."""

import json
import subprocess
import sys

import pytest
from harness import simulator
from msgspec.structs import replace

import loadchaos
from loadchaos.apis import promises_of, scoring
from loadchaos.checks.reply import sameness
from loadchaos.checks.reply.case import Case
from loadchaos.data.baseline import Baseline
from loadchaos.data.exchange import Choice, Exchange, Logprob, Reply, Row, Usage
from loadchaos.data.finding import Example, Finding, Reference, SentOp, Symptom
from loadchaos.data.op import Expect, Op
from loadchaos.data.profile import Profile, Target
from loadchaos.data.redact import Redactor
from loadchaos.data.verification import Means
from loadchaos.shrink import odds, standalone
from loadchaos.shrink.anonymize import without_prompts
from loadchaos.shrink.assertion import assertion_of
from loadchaos.shrink.comparison import Comparison
from loadchaos.shrink.search import Search
from loadchaos.shrink.writeup import Smallest, write_up
from loadchaos.traffic import script

BASELINE = Baseline(model="sim", models=["sim"], gap_s=0, prefill_s=0)
VLLM = Means(True, "cache_salt", "prompt_logprobs", scoring.ID_FIELDS[0])
SGLANG = Means(True, "cache_salt", "logprob_start_len", scoring.ID_FIELDS[1])
SECRET, PROMPT_IDS = "Tell a story about the merger.", [40_001, 40_002, 40_003]
SAMPLED, GREEDY = {"temperature": 1, "logprobs": True, "top_logprobs": 3}, {"temperature": 0}


def reply_to(fields, means=VLLM, logprob=-0.1):
    body = {"model": "sim", "messages": [{"role": "user", "content": SECRET}], "max_tokens": 24, "stream": True}
    body |= {"stream_options": {"include_usage": True}} | fields | means.id_fields
    row = Row("1.7.a", 1, "", 1, 1, end=2, outcome="completed", tokens=1, prompt_tokens=3)
    choice = Choice("x", finish="length", logprobs=[Logprob("x", logprob)], token_ids=[9])
    op = Op(body, "a", verify=True, tags=("streamed",))
    return Exchange(op, row, Reply(choices={0: choice}, prompt_ids=PROMPT_IDS))


def scores_of(exchange, means=VLLM, *, as_text=False):
    op = scoring.of_text(exchange, "x", means, "s") if as_text else scoring.of_ids(exchange, [9], means, "s")
    row = replace(exchange.row, key="1.p1.a", probe=True)
    return Exchange(op, row, Reply(prompt_scores=[Logprob("x", -1.1, (Logprob("y", -0.1),))]))


def finding_of(wrong, second, cause="logprobs", out_of=1):
    example = Example(Symptom("corruption", cause, "", "", ""), wrong, Reference(second, 0.1))
    finding = Finding("F1", "corruption", cause, "error", "", "", "", 2, 1, out_of=out_of, examples=[example])
    return replace(finding, traffic=[SentOp(wrong.op, wrong.row)])


def verdicts(tmp_path, shrunk, *flags):
    """What the standalone script and the profile make of a simulator."""
    with simulator(tmp_path, "--step-ms", "0.5", *flags) as sim:
        files = write_up(shrunk, Profile(target=Target(sim.url)), Redactor({}), "F1", anonymous=False)
        (tmp_path / "F1.yaml").write_text(files.profile)
        done = subprocess.run([sys.executable, "-I", "-S", "-"], input=files.script, capture_output=True, text=True)
        print(done.stdout, done.stderr)
        again = loadchaos.run(tmp_path / "F1.yaml", sets=["probes=false"], out=sim.log.with_suffix(""))
        print(again.findings)
        if again.verdict == "fail" and shrunk.steps[-1].scores:
            assert "Best there" in (sim.log.with_suffix("") / "report.html").read_text()
    return done.returncode, again.verdict


@pytest.mark.parametrize(
    ("fields", "cause", "means", "as_text", "fault", "variant"),
    [
        (SAMPLED, "logprobs", VLLM, False, "damaged-logprobs", ()),
        (SAMPLED, "logprobs", VLLM, True, "damaged-logprobs", ()),
        (GREEDY, "text", SGLANG, False, "damaged-token", ("--variant", "sglang")),
    ],
    ids=["completions", "chat", "generate"],
)
def test_the_files_tell_a_faulty_server_by_its_scores(tmp_path, fields, cause, means, as_text, fault, variant):
    wrong = reply_to(fields, means)
    finding = finding_of(wrong, scores_of(wrong, means, as_text=as_text), cause)
    made = Comparison(finding, "sim")
    steps = script.lettered(made.whole(made.steps))
    assert [(step.scores, step.verify) for step in steps] == [("", False), ("A", False)]
    shrunk = Smallest(steps, finding, 3, 3, BASELINE, True, odds.Odds(4, 2))
    assert verdicts(tmp_path, shrunk, "--fault", fault, *variant) == (1, "fail")
    assert verdicts(tmp_path, shrunk, *variant) == (0, "pass")


@pytest.mark.parametrize(
    ("cause", "fault", "fields"),
    [("usage", "damaged-usage", {}), ("detokenizer", "damaged-content", {}), ("sampling", "damaged-token", SAMPLED)],
)
def test_a_sampled_reply_that_scores_cannot_judge_gets_a_greedy_twin(tmp_path, cause, fault, fields):
    wrong = reply_to({"temperature": 1} | fields)
    finding = finding_of(wrong, scores_of(wrong), cause)
    made = Comparison(finding, "sim")
    steps = script.lettered(made.whole(made.steps))
    assert [step.body["temperature"] for step in steps] == [0, 0]
    shrunk = Smallest(steps, finding, 3, 3, BASELINE, True, odds.Odds(10, 2))
    assert verdicts(tmp_path, shrunk, "--fault", fault) == (1, "fail")
    assert verdicts(tmp_path, shrunk) == (0, "pass")


@pytest.mark.parametrize(("means", "variant"), [(VLLM, ()), (SGLANG, ("--variant", "sglang"))], ids=["vllm", "sglang"])
def test_a_scoring_request_is_held_to_its_twin_and_keeps_no_id_of_its_prompt(tmp_path, means, variant):
    wrong = scores_of(reply_to(SAMPLED, means), means)
    finding = finding_of(wrong, replace(wrong, row=replace(wrong.row, key="1.p2.a")))
    made = Comparison(finding, "sim")
    twin, again = steps = script.lettered(made.whole(made.anonymized(made.steps)))
    assert twin.body | {"cache_salt": ""} == again.body | {"cache_salt": ""}
    assert again.twin == twin.name and not any(str(token) in str(steps) for token in PROMPT_IDS)
    shrunk = Smallest(steps, finding, 3, 3, BASELINE, True, odds.Odds(3, 2))
    assert verdicts(tmp_path, shrunk, *variant) == (0, "pass")


def test_a_repeat_of_a_users_request_is_reworded_though_loadchaos_sent_it():
    wrong = reply_to(GREEDY)
    made = Comparison(finding_of(replace(wrong, row=replace(wrong.row, probe=True)), reply_to(GREEDY)), "sim")
    assert SECRET not in str(made.whole(made.anonymized(made.steps)))


def test_token_ids_are_replaced_by_as_many():
    body = without_prompts(Op({"prompt": [PROMPT_IDS, PROMPT_IDS[:1]]}, api="completions")).body
    assert list(map(len, body["prompt"])) == [3, 1] and "4000" not in str(body)


def test_a_gross_fault_in_one_reply_of_500_is_sent_often_enough_to_tell_from_noise():
    wrong = reply_to(SAMPLED, logprob=-9)
    made = Comparison(finding_of(wrong, scores_of(wrong), out_of=500), "sim")
    copies = made.copies()
    assert sum(not step.start.of for step in copies) == 4 and copies in made.suspects()
    sends = odds.replies_to_see(made.rate) // len(copies)
    assert sends <= odds.MOST_SENDS and odds.against_noise(sends, made.noise(copies)).needed == 2


def test_a_request_across_salts_gets_a_new_salt_in_a_replay_too():
    first = SentOp(Op({"messages": []}, "a"), Row("1.3.a", 1, "", 0, 0, end=1, outcome="completed"))
    second = SentOp(replace(first.op, name="b", follows="a", tags=("across-salts",)), replace(first.row, key="1.3.b"))
    steps = script.steps_of(Finding("F1", "cross-talk", "salt", "error", "", "", "", 2, 1, traffic=[first, second]), "")
    assert [(step.follows, step.tags) for step in script.lettered(steps)] == [("", ()), ("A", ("across-salts",))]
    assert script.only(steps[1:])[0].follows == ""


@pytest.mark.parametrize(
    ("last", "finish", "shows"), [(" a", "stop", True), (" a", "length", False), ("", "stop", None)]
)
def test_the_script_tells_a_stop_at_the_limit_by_its_last_token(last, finish, shows):
    op = Op({"messages": [], "max_tokens": 1}, "A")
    choice = Choice(" a", finish="stop", logprobs=[Logprob(" a", -1)])
    exchange = Exchange(op, Row("1.0.a", 1, "", 0, 0, status=200), Reply("1", {0: choice}, Usage(3, 1, 4)))
    example = Example(Symptom("protocol", "stop-at-limit", "", "", ""), exchange)
    finding = Finding("F1", "protocol", "stop-at-limit", "error", "", "", "", 2, 1, examples=[example])
    reply = standalone.Reply()
    reply.status, reply.usage, reply.logprobs = 200, [3, 1, 4], [(last, -1, [])]
    reply.choices[0]["finish"] = finish
    assert standalone.shows_fault(reply, assertion_of(finding, [op], BASELINE, 0)["replies"]["A"]) is shows


@pytest.mark.parametrize(
    ("means", "as_text"), [(VLLM, False), (VLLM, True), (SGLANG, False)], ids=["completions", "chat", "generate"]
)
def test_a_crash_that_needs_a_scoring_request_keeps_it(tmp_path, means, as_text):
    reply = reply_to(SAMPLED, means)
    traffic = [SentOp(each.op, each.row) for each in (reply, scores_of(reply, means, as_text=as_text))]
    finding = Finding("F1", "crash", "gone", "error", "", "", "", 2, 1, traffic=traffic)
    search = Search(script.steps_of(finding, "sim"))
    candidates = search.candidates()
    with pytest.raises(StopIteration):
        candidate = next(candidates)
        while True:
            fields = {field for step in candidate.steps for field in step.body}
            candidate = candidates.send(not fields.isdisjoint({"prompt_logprobs", "logprob_start_len"}))
    (kept,) = steps = script.lettered(list(map(without_prompts, search.best)))
    assert kept.api == traffic[1].op.api
    variant = ("--variant", "sglang") if means is SGLANG else ()
    assert verdicts(tmp_path, Smallest(steps, finding, 3, 3, BASELINE, True), *variant) == (0, "pass")


@pytest.mark.parametrize(("shift", "deviates"), [(0.05, False), (3, True)])
def test_two_scorings_of_one_prompt_must_agree(shift, deviates):
    twin = scores_of(reply_to(SAMPLED))
    op = replace(twin.op, twin="A", expect=Expect(same="logprobs", within=0.5))
    again = Exchange(op, twin.row, Reply(prompt_scores=[Logprob("x", -1.1 - shift)]))
    (check,) = sameness.checks
    assert bool(check.function(Case(again, promises_of(op), BASELINE, "completed", [], [], twin))) == deviates

    def request(logprob):
        made = standalone.Request({"scores_from": 1})
        listed = [None, {"9": {"logprob": logprob, "decoded_token": "x"}}]
        choice = {"finish_reason": "length", "prompt_token_ids": [1, 9], "prompt_logprobs": listed}
        standalone.read_document(json.dumps({"choices": [choice]}).encode(), made.reply)
        return made

    assertion = assertion_of(finding_of(again, twin), [op], BASELINE, 0)
    assert bool(standalone.deviation_of_scores(request(-1.1), request(-1.1 - shift), assertion)) == deviates
