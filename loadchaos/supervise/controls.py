"""Controls: where the model may explain a symptom, the same requests are sent alone in the calm."""

import itertools
from math import ceil, log

from msgspec.structs import replace

from loadchaos.check.server.ledger import Case
from loadchaos.data.finding import SentOp
from loadchaos.data.op import Cue, Op
from loadchaos.data.stats import wilson
from loadchaos.supervise.session import Session

_CHANCE = 0.001
"""Of calling a model's habit a fault: that many clean controls in a row, were the rate the same alone."""
_LEAST_COUNT, _TELLING_COUNT, _MOST_CONTROLS = 3, 8, 300


def alone(op: Op) -> Op:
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
            case.happens_alone = True


def _peers(session: Session, case: Case) -> list[SentOp]:
    """The recent requests that could have shown it. Ingredients narrow them only when they are not shared by chance."""
    common = set(case.finding.ingredients if case.finding.count >= _TELLING_COUNT else ())
    return [
        visit
        for visit in session.recorder.traffic.ended
        if visit.row.workload in case.workloads
        and (visit.row.outcome == "completed" or visit.row.flagged)
        and common.issubset(visit.op.tags)
        and not visit.op.expect.invalid
    ]


async def _control(session: Session, case: Case, deadline: float) -> None:
    finding, peers, keys = case.finding, _peers(session, case), set(case.keys)
    examples = [example.exchange.op for example in finding.examples]
    count = sum(visit.row.key in keys for visit in peers)
    needed = ceil(log(_CHANCE) / log(1 - min(max(wilson(count, len(peers))[0], 1e-6), 0.5)))
    # The failing requests alone would be a biased sample: at temperature 0, others fail alone in their stead.
    plan = [*examples, *(visit.op for visit in peers if visit.op.max_tokens)]
    conclusive = count >= _LEAST_COUNT and needed <= _MOST_CONTROLS
    if finding.code == "server-error":
        # Whether a request is valid is no matter of chance.
        plan, needed, conclusive = examples, 2 * len(examples), True
    sent, began = 0, session.now()
    for op in itertools.islice(itertools.cycle(plan), needed if conclusive else len(examples)):
        now = session.now()
        if sent and now + (0 if sent < len(examples) else (needed - sent) * (now - began) / sent) > deadline:
            break
        result = await session.ask(alone(op), as_is=True)
        if result.symptom and (result.symptom.code, result.symptom.cause) == (finding.code, finding.cause):
            words = f"It happens alone too (control {sent + 1}), so the model or a setting may explain it."
            session.ledger.rule(case, "warning", words)
            case.happens_alone = True
            return
        if result.exchange.row.outcome != "completed":
            break
        sent += 1
    counts = f"{count} of {len(peers)} such requests under load, 0 of {sent} alone"
    if conclusive and sent >= needed:
        session.ledger.rule(case, "error", f"{counts}: it takes the load.")
    else:
        session.ledger.rule(case, "warning", f"{counts}: too few to tell the server from the model.")
