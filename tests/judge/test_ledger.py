from judge.histories import judge_of

from loadchaos.data import events
from loadchaos.data.exchange import Refusal
from loadchaos.data.finding import Symptom
from loadchaos.judge.check import Occurrence
from loadchaos.traffic.features import is_unsupported


def released(*occurrences):
    blame = judge_of().blame
    blame.take(events.LoadEnded(10), occurrences)
    blame.take(events.Finished(10), [])
    return blame.ledger.refresh()


def filed(*hits):
    symptoms = [
        (Symptom(code, "cause", "title", "promised", "seen", confidence), log) for code, confidence, log in hits
    ]
    findings = released(*(Occurrence(symptom, at=1, log=log) for symptom, log in symptoms))
    return [(finding.code, finding.severity, finding.log) for finding in findings]


def test_the_logs_account_of_a_failure_is_its_evidence():
    found = filed(("server-log", "certain", "CUDA error"), ("server-error", "certain", ""))
    assert found == [("server-error", "error", "CUDA error")]


def test_a_fatal_line_does_not_vanish_into_a_warning():
    found = filed(("server-log", "certain", "CUDA error"), ("server-error", "control", ""))
    assert found == [("server-error", "warning", ""), ("server-log", "error", "CUDA error")]


def test_the_same_account_with_no_failure_seen_is_no_second_finding():
    hits = [(1, "server-log", "a"), (1, "server-error", "500"), (9, "server-log", "a"), (9, "server-log", "b")]
    findings = released(
        *(Occurrence(Symptom(code, cause, "title", "promised", "seen"), at) for at, code, cause in hits)
    )
    assert [(finding.code, finding.cause) for finding in findings] == [("server-error", "500"), ("server-log", "b")]


def test_an_exception_is_not_a_missing_feature():
    assert is_unsupported(Refusal("image input is not supported", 500))
    assert not is_unsupported(Refusal("TypeError: unsupported operand type(s) for +", 500))
