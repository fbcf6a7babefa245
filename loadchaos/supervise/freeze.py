"""One request that freezes all the others."""

import trio
from msgspec.structs import replace

from loadchaos.check.server.ledger import Hit
from loadchaos.check.server.silence import FREEZE_S, prefill_s
from loadchaos.data.finding import SentOp, Symptom
from loadchaos.plan import probes
from loadchaos.supervise.controls import alone
from loadchaos.supervise.session import Session


def _unexplained(session: Session) -> tuple[float, float, SentOp] | None:
    """The longest standstill of all streams that no prefill explains, and the largest request that came just before."""
    pulse, traffic = session.recorder.pulse, session.recorder.traffic
    for start, end in sorted(pulse.freezes, key=lambda span: span[0] - span[1])[:20]:
        around = [visit for visit in traffic.since(start - 0.5) if visit.row.sent < end]
        if not any(
            visit.op.streamed and visit.row.sent < start + 0.5 < end - 0.5 < (visit.row.end or end) for visit in around
        ):
            continue  # Nobody was waiting for a stream.
        newcomers = [visit for visit in around if visit.row.sent < start + 0.5 and (visit.row.first or end) > start]
        if newcomers and end - start > _explained_s(session, newcomers):
            return start, end, max(newcomers, key=lambda visit: visit.size)
    return None


def _explained_s(session: Session, visits: list[SentOp]) -> float:
    sizes = [visit.size for visit in visits if not 400 <= visit.row.status < 500]
    return FREEZE_S + 20 * session.baseline.gap_s + prefill_s(sizes, session.baseline) / 3


async def control_freeze(session: Session) -> None:
    """A freeze is the server's fault if one request causes it again, twice, beside an innocent stream."""
    if ("slowdown", "freeze") in session.ledger.cases or (found := _unexplained(session)) is None:
        return
    (start, end, suspect), baseline = found, session.baseline
    session.phase = "control for a freeze"
    for _ in range(2):
        bystander = session.prober.start(probes.long_generation(baseline, 64 + int(1 / baseline.gap_s)))
        with trio.move_on_after(session.allowance().first_token_s):
            await bystander.output.wait()
        op = alone(suspect.op)
        culprit = (await session.ask(replace(op, body=op.body | {"max_tokens": 4}), as_is=True)).exchange
        with trio.move_on_after(session.allowance().token_gap_s + end - start):
            await bystander.done.wait()
        (watched,) = await session.prober.leave(bystander)
        visits = [SentOp(watched.exchange.op, watched.exchange.row), SentOp(culprit.op, culprit.row, suspect.size)]
        if watched.exchange.longest_gap <= _explained_s(session, visits[1:]):
            return
    seen = (
        f"every stream stood still for {end - start:.1f} s after a request of {suspect.size:,} bytes; "
        f"sent again beside one stream, it froze that twice more, last for {watched.exchange.longest_gap:.1f} s"
    )
    promise = "A request delays the others by no more than its prefill."
    symptom = Symptom("slowdown", "freeze", "One request freezes all the others", promise, seen)
    session.ledger.add(Hit(symptom, culprit.row.sent, visits[1], culprit, visits))
