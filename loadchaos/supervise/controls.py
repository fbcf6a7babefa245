"""Controls: where the model may explain a symptom, the same requests are sent alone in the calm."""

import itertools
from math import ceil, log

import trio
from msgspec.structs import replace

from loadchaos.check.ledger import Case, Hit
from loadchaos.check.silence import prefill_s
from loadchaos.data.finding import Symptom, Visit
from loadchaos.data.op import Cue, Op
from loadchaos.data.stats import wilson
from loadchaos.drive.meter import FREEZE_S
from loadchaos.plan import probes
from loadchaos.supervise.session import Session

_CHANCE = 0.001
"""Of calling a model's habit a fault: that many clean controls in a row, were the rate the same alone."""
_LEAST_COUNT, _MOST_CONTROLS = 3, 300
_NEVER_AGAIN = 2**40


def _alone(op: Op) -> Op:
    return replace(op, start=Cue(), leave=None, read="promptly", follows="", twin="")


async def run_controls(session: Session, budget_s: float) -> None:
    session.ledger.refresh()
    deadline = session.now() + budget_s
    for case in [case for case in session.ledger.cases.values() if case.awaits_control]:
        session.phase = f"controls for {case.finding.id}"
        if case.loaded and case.finding.examples:
            await _control(session, case, deadline)
        else:
            session.ledger.rule(case, "warning", "It happened to a request that was sent alone.")


async def _control(session: Session, case: Case, deadline: float) -> None:
    finding = case.finding
    examples = [example.exchange.op for example in finding.examples]
    rate = wilson(finding.count, finding.out_of)[0]
    needed = ceil(log(_CHANCE) / log(1 - min(rate, 0.5)))
    # The failing requests alone would be a biased sample: at temperature 0, others fail alone in their stead.
    others = [visit.op for visit in session.recorder.traffic.ended if visit.row.workload in case.workloads]
    plan = [*examples, *(op for op in others if not op.expect.invalid and op.max_tokens)]
    conclusive = finding.count >= _LEAST_COUNT and needed <= _MOST_CONTROLS
    if finding.code == "server-error":
        plan, needed, conclusive = (
            examples,
            2 * len(examples),
            True,
        )  # Whether a request is valid is no matter of chance.
    sent, began = 0, session.now()
    for op in itertools.islice(itertools.cycle(plan), needed if conclusive else len(examples)):
        in_time = (
            sent < len(examples) or session.now() + (needed - sent) * (session.now() - began) / sent / 2 < deadline
        )
        if not in_time or (sent and session.now() > deadline):
            break
        result = await session.ask(_alone(op), as_is=True)
        if result.symptom and (result.symptom.code, result.symptom.cause) == (finding.code, finding.cause):
            words = f"It happens alone too (control {sent + 1}), so the model or a setting may explain it."
            session.ledger.rule(case, "warning", words)
            case.controlled_at = _NEVER_AGAIN
            return
        if result.exchange.row.outcome != "completed":
            break
        sent += 1
    counts = f"{finding.count} of {finding.out_of} under load, 0 of {sent} alone"
    if conclusive and sent >= needed:
        session.ledger.rule(case, "error", f"{counts}: it takes the load.")
    else:
        session.ledger.rule(case, "warning", f"{counts}: too few to tell the server from the model.")


def unexplained_freeze(session: Session) -> tuple[float, float, Visit] | None:
    """The longest standstill of all streams that no prefill explains, and the largest request that came just before."""
    pulse, traffic = session.recorder.pulse, session.recorder.traffic
    for start, end in sorted(pulse.freezes, key=lambda span: span[0] - span[1])[:20]:
        around = [visit for visit in traffic.since(start) if visit.row.sent < end]
        if any(start + 0.5 < (visit.row.first or 0) < end - 0.5 for visit in around):
            continue
        newcomers = [visit for visit in around if visit.row.sent < start + 0.5 and (visit.row.first or end) > start]
        if newcomers and end - start > _explained_s(session, newcomers):
            return start, end, max(newcomers, key=lambda visit: visit.size)
    return None


def _explained_s(session: Session, visits: list[Visit]) -> float:
    sizes = [visit.size for visit in visits if not 400 <= visit.row.status < 500]
    return FREEZE_S + 20 * session.baseline.gap_s + prefill_s(sizes, session.baseline) / 2


async def control_freeze(session: Session) -> None:
    """A freeze is the server's fault if one request causes it again, twice, beside an innocent stream."""
    if ("slowdown", "freeze") in session.ledger.cases or (found := unexplained_freeze(session)) is None:
        return
    (start, end, suspect), baseline = found, session.baseline
    session.phase = "control for a freeze"
    for _ in range(2):
        bystander = session.prober.start(probes.long_generation(baseline, 64 + int(1 / baseline.gap_s)))
        with trio.move_on_after(session.allowance().first_token_s):
            await bystander.output.wait()
        op = _alone(suspect.op)
        culprit = (await session.ask(replace(op, body=op.body | {"max_tokens": 4}), as_is=True)).exchange
        await trio.sleep(0.2 + 4 * baseline.gap_s)
        (watched,) = await session.prober.leave(bystander)
        visits = [Visit(watched.exchange.op, watched.exchange.row), Visit(culprit.op, culprit.row, suspect.size)]
        if watched.exchange.longest_gap <= _explained_s(session, visits[1:]):
            return
    seen = (
        f"every stream stood still for {end - start:.1f} s after a request of {suspect.size:,} bytes; "
        f"sent again beside one stream, it froze that twice more, last for {watched.exchange.longest_gap:.1f} s"
    )
    promise = "A request delays the others by no more than its prefill."
    symptom = Symptom("slowdown", "freeze", "One request freezes all the others", promise, seen)
    session.ledger.add(Hit(symptom, culprit.row.sent, visits[1], culprit, visits))
