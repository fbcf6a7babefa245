"""`run --against`, on two simulators and on generated records."""

import json
from random import Random

import pytest
from compare.halves import side_by_side
from harness import cli, read_summary, simulator, slow_except

from loadchaos.compare.comparison import as_upgrade, compare, regressions_of
from loadchaos.data import histogram
from loadchaos.data.baseline import Baseline, Feature
from loadchaos.data.finding import Finding, SentOp
from loadchaos.data.record import Record, Round, Run, TimeSlice
from loadchaos.data.tally import Tally
from loadchaos.data.upgrade import Recheck, Upgrade

# The new server's flags, the old one's, and a word of the regression.
CASES = {
    "equal": ([], [], ""),
    "shared defect": (["--fault", "swapped-text"], ["--fault", "swapped-text"], ""),
    "mended defect": ([], ["--fault", "usage-mismatch"], ""),
    "new defect": (["--fault", "stream-cut"], [], "stream-cut"),
    "new crash": (["--fault", "disconnect-crash"], [], "crash"),
    "lost feature": (["--variant", "transformers"], [], "json_schema"),
}


def run_against(folder, new_flags, old_flags, *options):
    with simulator(folder, *new_flags) as new, simulator(folder, *old_flags) as old:
        done = cli("run", "mixed", "--url", new.url, "--against", old.url, "--out", folder / "run", *options)
    return done, read_summary(folder / "run")


@pytest.mark.parametrize("case", slow_except(CASES))
def test_only_a_regression_fails(case, tmp_path):
    new, old, word = CASES[case]
    done, summary = run_against(tmp_path, new, old, "--duration", "20s", "--seed", 1)
    # Figures depend on the machine, so benchmarks/upgrade.py measures those.
    worse = [each for each in summary["regressions"] if each["kind"] != "figure"]
    assert word in str(worse) if word else worse == [], done.stdout
    has_failed = bool(summary["regressions"])
    assert (done.returncode == 1, summary["verdict"] == "fail") == (has_failed, has_failed), done.stdout
    for name in ("summary.md", "junit.xml", "report.html"):
        assert ("Do not ship it" in (tmp_path / "run" / name).read_text()) == has_failed
    assert ('failures="0"' in (tmp_path / "run/junit.xml").read_text()) == (not has_failed)


def test_a_shared_defect_passes_and_both_get_the_same_requests(tmp_path):
    from loadchaos.data.events import Sent
    from loadchaos.store.database import read_history

    flags = ["--fault", "usage-mismatch", "--step-ms", "0.5"]
    rules = ["--set", "probes=false", "--set", "chaos.cancel=0"]
    _, summary = run_against(tmp_path, flags, flags, "--requests", 60, *rules)
    assert {each["status"] for each in summary["findings"] if each["severity"] == "error"} == {"shared"}
    assert [each for each in summary["regressions"] if each["kind"] != "figure"] == []
    new, old = (
        {each.row.key: each.op.body for each in read_history(folder) if isinstance(each, Sent) and each.op.name == "a"}
        for folder in (tmp_path / "run", tmp_path / "run/against")
    )
    load = [key for key in new if ".p" not in key]
    assert len(load) > 40 and all(new[key] == old[key] for key in load)
    compared = json.loads(cli("compare", tmp_path / "run/against", tmp_path / "run", "--json").stdout)
    assert (compared["verdict"], compared["reasons"]) == (summary["verdict"], summary["reasons"])
    assert compared["performance"] == summary["against"]["figures"]
    muted = "findings={code: protocol, mute: known}"
    cli("judge", tmp_path / "run", "--out", tmp_path / "again", "--set", muted)
    assert {each["severity"] for each in read_summary(tmp_path / "again")["against"]["findings"]} == {"warning"}


def test_a_rare_corruption_is_explained_by_cross_talk_on_both():
    def found(code, count):
        return Finding(code, code, "", "error", "", "", "", 1, 1, count, traffic=[SentOp])

    def status(count, *shared):
        return side_by_side([found("corruption", count), *shared], list(shared))[-1].status

    mixing = found("cross-talk", 30)
    assert (status(3), status(3, mixing), status(20, mixing)) == ("unconfirmed", "shared", "new")
    computed = found("corruption", 3)
    computed.cause = "logprobs"
    assert side_by_side([computed, mixing], [mixing])[-1].status == "unconfirmed"


def generated(rng, slowdown=1.0, faults=(0, 0), lost=False):
    """Two records of a minute on a machine that drifts by half, and what rechecks of a rare error would show."""
    records = [Record(Run("0", "mixed", "", 1, "", url, state="finished")) for url in ("new", "old")]
    drift, steps = 1.0, rng.choice([-0.04, 0.04])
    for number in range(1, 11):
        for side in (0, 1) if number % 2 else (1, 0):
            drift *= 1 + steps / 2 + rng.gauss(0, 0.02)
            gap_s = 0.01 * drift * rng.lognormvariate(0, 0.03) * (slowdown if side == 0 else 1)
            count, at = round(0.3 / gap_s), 3.0 * number
            tally = Tally(completed=count, judged=count, tokens=round(20 / gap_s))
            for name, usual, samples in ("itl", gap_s, 300), ("ttft", 3 * gap_s, count), ("e2e", 70 * gap_s, count):
                histogram.record(getattr(tally, name), (usual * rng.lognormvariate(0, 0.4) for _ in range(samples)))
            records[side].rounds.append(Round(number, "load", "load", at, at + 2.5, at + 2.9, sent_until=at + 2.5))
            records[side].slices.append(TimeSlice(at, at + 2.5, {"chat": tally}))
    for record, share in zip(records, faults, strict=True):
        record.run.baseline = Baseline(
            features={"stop": Feature("accepted" if lost and record is records[0] else "enforced")}
        )
        if count := sum(rng.random() < share for _ in range(300)):
            record.findings = [
                Finding("F1", "stream-cut", "cut", "error", "Cut", "", "", 1, 1, count, traffic=[SentOp])
            ]
    rechecks = []
    if records[0].findings and not records[1].findings:
        # Its own traffic is far likelier to show a fault than any request is.
        shown, chances = [0, 0], [min(0.9, 40 * share) for share in faults]
        for trials in range(1, 9):
            shown = [count + (rng.random() < chance) for count, chance in zip(shown, chances, strict=True)]
            rechecks = [Recheck("stream-cut", "cut", (shown[0], trials), (shown[1], trials))]
            if shown[1] or shown[0] >= 3:
                break
    (new, old), paired = records, Upgrade("old", rechecks=rechecks)
    comparison = compare(old, new, paired)
    new.run.against, new.run.regressions = as_upgrade(comparison, old, paired), regressions_of(comparison)
    assert new.verdict == comparison.verdict
    return records[0].verdict


@pytest.mark.parametrize(
    "case", [{}, {"faults": (0.003, 0.003)}, {"faults": (0.01, 0.01)}, {"faults": (0.1, 0.1)}], ids=str
)
@pytest.mark.slow
def test_equal_servers_seldom_fail(case):
    assert [generated(Random(seed), **case) for seed in range(100)].count("fail") <= 1


@pytest.mark.parametrize("case", [{"slowdown": 1.25}, {"faults": (0.02, 0)}, {"lost": True}], ids=str)
@pytest.mark.slow
def test_a_regression_is_seldom_missed(case):
    assert [generated(Random(seed), **case) for seed in range(100)].count("fail") >= 95


def test_an_error_that_was_only_a_warning_is_not_shared():
    now, was = (Finding("F1", "bad-json", "", each, "", "", "", 1, 1, 5) for each in ("error", "warning"))
    assert side_by_side([now], [was])[0].status == "unconfirmed"
