"""A rate is failures over the requests of the load that could have failed."""

from judge import histories
from judge.histories import STREAM, asked, feed, found, judge_of, probe, request, requests
from msgspec.structs import replace

from loadchaos.data import events
from loadchaos.data.baseline import Feature
from loadchaos.data.op import Expect, Op
from loadchaos.data.record import Record, Run
from loadchaos.report import words
from loadchaos.report.summary import summarize

PAST_THE_STOP = "one two STOP and a good many words after it"


def summary_of(judge):
    found(judge)
    (finding,) = summarize(Record(Run("", "", "", 1, "", ""), findings=judge.findings())).findings
    return finding


def rate_of(judge):
    rate = summary_of(judge).rate
    return rate.count, rate.out_of


def ignoring_stops(monkeypatch, **profile):
    baseline = replace(histories.BASELINE, features={"stop": Feature("enforced")})
    monkeypatch.setattr(histories, "BASELINE", baseline)
    with_stop = {"body": STREAM | {"stop": ["STOP"]}}
    history = [
        requests(2, PAST_THE_STOP, replica="a", **with_stop),
        requests(2, "one two", replica="b", **with_stop),
        requests(50, replica="a"),
        requests(50, replica="b"),
    ]
    return judge_of(*history, baseline=baseline, **profile)


def test_an_ignored_stop_is_counted_among_the_requests_that_had_one(monkeypatch):
    finding = summary_of(ignoring_stops(monkeypatch))
    assert (finding.rate.count, finding.rate.out_of) == (2, 4)
    assert {name: (rate.count, rate.out_of) for name, rate in finding.by_replica.items()} == {"a": (2, 2), "b": (0, 2)}


def test_requests_that_could_not_fail_do_not_help_a_fault_to_be_tolerated(monkeypatch):
    assert found(ignoring_stops(monkeypatch, findings=[{"code": "runaway", "tolerate": 0.05}]))[0][0] == "error"


def test_probes_are_on_neither_side_of_a_rate_and_are_named_apart():
    probes = [events.Probed(3, probe(2, 3, "failed", status=500)) for _ in range(80)]
    history = [requests(74), requests(26, "failed", status=500), probes]
    finding = summary_of(judge_of(*history))
    assert (finding.count, finding.rate.count, finding.rate.out_of) == (106, 26, 100)
    assert words.times(finding) == "26 times in the load and 80 in loadchaos's own requests"
    assert found(judge_of(*history, findings=[{"code": "server-error", "tolerate": 0.3}]))[0][0] == "warning"


def mixed(fails, **kinds):
    """200 requests. Each tenth is of the kind, and `fails` is asked with the number of each."""
    plain = Op(STREAM, name="a", workload="chat")
    ops = [replace(plain, **kinds) if number % 10 == 0 else plain for number in range(200)]
    return judge_of(*(request(1, 2, "no", status=500 if fails(n) else 200, op=op) for n, op in enumerate(ops)))


def test_an_error_that_only_one_kind_of_request_gets_is_counted_among_that_kind():
    for kind in {"tags": ("image",)}, {"workload": "rare"}, {"api": "completions"}:
        assert rate_of(mixed(lambda number: number % 20 == 0, **kind)) == (10, 20)
    facts = dict(words.finding_facts(summary_of(mixed(lambda number: number % 10 == 0, workload="rare"))))
    assert facts["How often"].startswith("20 of 20 requests of the workload rare: 100%")


def test_what_a_few_failures_happen_to_share_does_not_narrow_their_rate():
    assert rate_of(mixed(lambda number: number == 50, workload="rare")) == (1, 200)
    assert rate_of(mixed(lambda number: number % 7 == 0, workload="rare")) == (29, 200)


def test_a_missed_expect_is_counted_in_its_own_workload():
    def expecting(workload, count, text):
        return requests(count, text, op=Op(STREAM, name="a", workload=workload, expect=Expect(contains="yes")))

    assert rate_of(judge_of(expecting("one", 1, "no"), expecting("one", 3, "yes"), expecting("two", 9, "yes"))) == (
        1,
        4,
    )


def test_an_own_check_is_counted_among_the_replies_that_it_judged():
    failure = events.OwnFailure("mine", "wrong", histories.exchange(1, 2))
    assert rate_of(judge_of(requests(90), events.OwnChecksRan(3, {"mine": 5}, [failure]))) == (1, 5)


def test_a_control_on_which_the_check_could_not_fail_is_not_a_clean_one():
    def leaking(number):
        body = STREAM | {"messages": [{"role": "user", "content": f"Prompt {'abcdefghij'[number % 10]}"}]}
        return request(1, 2, "one </think> two", body=body)

    judge = judge_of(*map(leaking, range(20)), requests(20, ""), events.LoadEnded(3))
    (question,) = (each for each in asked(judge, 4) if each.code == "markup-leak")
    feed(judge, events.ControlsBegan(4, question.code, question.cause, question.count, question.peers))
    ignoring_eos = STREAM | {"ignore_eos": True}
    while judge.blame.controls.still_needed()[0]:
        feed(judge, events.SentAlone(5, probe(4, 5, "fine", body=ignoring_eos)))
    assert ("warning", "markup-leak", "content") in found(feed(judge, events.ControlsEnded(6)))
