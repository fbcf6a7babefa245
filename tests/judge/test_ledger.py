from loadchaos.data.exchange import Refusal
from loadchaos.data.finding import Symptom
from loadchaos.judge.ledger import Ledger, Occurrence
from loadchaos.judge.traffic import Traffic
from loadchaos.traffic.features import is_unsupported


def filed(*hits):
    ledger = Ledger(Traffic(), [])
    for code, confidence, log in hits:
        ledger.add(Occurrence(Symptom(code, "cause", "title", "promised", "seen", confidence), at=1, log=log))
    ledger.release(before=2)
    return [(finding.code, finding.severity, finding.log) for finding in ledger.refresh()]


def test_the_logs_account_of_a_failure_is_its_evidence():
    found = filed(("server-log", "certain", "CUDA error"), ("server-error", "certain", ""))
    assert found == [("server-error", "error", "CUDA error")]


def test_a_fatal_line_does_not_vanish_into_a_warning():
    found = filed(("server-log", "certain", "CUDA error"), ("server-error", "control", ""))
    assert found == [("server-error", "warning", ""), ("server-log", "error", "CUDA error")]


def test_the_same_account_with_no_failure_seen_is_no_second_finding():
    ledger = Ledger(Traffic(), [])
    for at, code, cause in [
        (1, "server-log", "a"),
        (1, "server-error", "500"),
        (9, "server-log", "a"),
        (9, "server-log", "b"),
    ]:
        ledger.add(Occurrence(Symptom(code, cause, "title", "promised", "seen"), at))
    ledger.release(before=10)
    assert list(ledger.cases) == [("server-error", "500"), ("server-log", "b")]


def test_an_exception_is_not_a_missing_feature():
    assert is_unsupported(Refusal("image input is not supported", 500))
    assert not is_unsupported(Refusal("TypeError: unsupported operand type(s) for +", 500))
