"""What is said at the end of a run: thresholds, the tester's own health, and what was really exercised."""

from msgspec.structs import replace

from loadchaos.check.server import slo
from loadchaos.check.server.ledger import Hit
from loadchaos.data import histogram
from loadchaos.data.exchange import STAGE_WORDS, Stage
from loadchaos.data.tally import Tally
from loadchaos.supervise.session import Session

_LAG_WARNS_S, _LAG_SPOILS_S = 0.05, 0.25
_BUSY_CORE = 0.9
_ENOUGH_TO_JUDGE = 5


def conclude(session: Session, *, complete: bool) -> None:
    """`complete`: the run reached its planned end, so what it failed to exercise counts against it."""
    overloaded = _own_health(session)
    _exercised(session, complete=complete)
    recorder = session.recorder
    for threshold in session.profile.slo if complete else ():
        tally = recorder.by_workload.get(threshold.workload, Tally()) if threshold.workload else recorder.total
        for outcome in slo.check(threshold, tally, recorder.load_seconds):
            if isinstance(outcome, str):
                session.run.doubts.append(outcome)
            else:
                symptom = replace(outcome, confidence="hint") if overloaded else outcome
                session.ledger.add(Hit(symptom, session.now(), traffic=[]))


def _own_health(session: Session) -> bool:
    """Returns whether the tester was so far behind that no figure can be trusted."""
    run, recorder = session.run, session.recorder
    tester, troubles, sent = run.tester, recorder.troubles, recorder.total.sent
    lag_p90, lag_p99 = (histogram.percentile_s(tester.loop_lag, percent) or 0 for percent in (90, 99))
    advice = "add --workers, or run it on a less busy machine"
    if tester.cpu > _BUSY_CORE or lag_p99 > _LAG_WARNS_S:
        figures = f"a worker used {tester.cpu:.0%} of a core; its timers were {lag_p99 * 1e3:.0f} ms late at p99"
        tester.warnings.append(f"The tester may be the bottleneck ({figures}): {advice}.")
    if (late := histogram.percentile_s(recorder.total.lateness, 90) or 0) > _LAG_SPOILS_S:
        tester.warnings.append(f"One request in ten went out over {late:.2f} s late; add that to its latency.")
    if recorder.resent:
        words = f"The server closed kept-alive sockets early, so {recorder.resent} of the requests went out twice"
        tester.warnings.append(f"{words}; later ones had a connection each.")
    tester.local_errors = troubles.total()
    if troubles:
        words = f"{troubles.total()} requests failed on the tester's side: {troubles.most_common(1)[0][0]}"
        (run.doubts if troubles.total() > sent / 100 else tester.warnings).append(words)
    if overloaded := lag_p90 > _LAG_SPOILS_S:
        run.doubts.append(f"the tester was overloaded (its timers were {lag_p90:.2f} s late at p90): {advice}")
    return overloaded


def _exercised(session: Session, *, complete: bool) -> None:
    run, recorder, profile = session.run, session.recorder, session.profile
    total, doubts = recorder.total, run.doubts if complete else []
    for name, tally in recorder.by_workload.items():
        if tally.judged:
            session.tested(f"{name}: {tally.judged:,} of {tally.sent:,} replies judged")
        elif tally.sent > tally.cancelled and complete:
            why = f"no reply of {name} could be judged: " + (
                "all ended too soon; raise its max_tokens" if tally.completed else "all were refused or failed"
            )
            chosen = profile.mode != "hunt" and any(each.name == name for each in profile.workloads)
            tried = tally.sent - tally.cancelled >= _ENOUGH_TO_JUDGE
            (doubts if chosen and tried and profile.probes else run.untested).append(why)
    stage: Stage
    for stage, words in STAGE_WORDS.items():
        if count := total.left.get(stage):
            session.tested(f"clients that leave {words}: {count:,}")
    if not total.cancelled:
        session.untested("clients that leave: " + ("none did" if profile.chaos.cancel else "chaos.cancel is 0"))
    if not session.logbook.lines:
        session.untested(
            "the server's log: "
            + (f"no line came to {profile.target.log}" if profile.target.log else "set target.log or target.launch")
        )
    if profile.probes and not run.baseline.enforces("gauges") and (gauges := run.baseline.features.get("gauges")):
        by_log = session.logbook.counts is not None
        session.untested(f"{'KV leaks' if by_log else 'running requests and KV leaks'}: {gauges.why}")
    if recorder.key_refusals:
        doubts.append(f"{recorder.key_refusals} requests were refused for their key (401 or 403)")
    if not total.completed and not total.tokens and not (total.cancelled and total.cancelled == total.sent):
        doubts.append("nothing was exercised: no request of the load was answered")
