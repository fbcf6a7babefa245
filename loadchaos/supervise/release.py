"""Cancel-release probes: start a long generation, leave at one stage, and time how long the server holds on."""

import random
from dataclasses import dataclass

import trio
from msgspec.structs import replace

from loadchaos.check.server.ledger import Hit
from loadchaos.check.server.silence import Allowance
from loadchaos.data.exchange import STAGE_WORDS
from loadchaos.data.finding import SentOp, Symptom
from loadchaos.data.op import Cue, Op
from loadchaos.plan import probes, schedule, text
from loadchaos.plan.recipe import ASSUMED_CONTEXT
from loadchaos.supervise.prober import Result
from loadchaos.supervise.session import Session
from loadchaos.supervise.settle import RELEASE_PROMISE, can_watch, objection, wait_for_release

_PREFILL_S = 0.25
_LEAST_TOLERANCE_S = 2.5
_NEIGHBOUR_LINGERS_S = 3.0
"""So that a replay of the finding has the neighbour for longer than its own patience."""


@dataclass(frozen=True)
class Departure:
    streamed: bool
    early: bool
    beside_neighbour: bool

    @property
    def words(self) -> str:
        stage = "in prefill" if self.early else "in decode"
        company = "beside a neighbour" if self.beside_neighbour else "alone"
        return f"{'streamed' if self.streamed else 'not streamed'}, {stage}, {company}"


DEPARTURES = (
    Departure(streamed=True, early=False, beside_neighbour=False),
    Departure(streamed=False, early=False, beside_neighbour=True),
    Departure(streamed=True, early=True, beside_neighbour=False),
    Departure(streamed=False, early=False, beside_neighbour=False),
    Departure(streamed=True, early=False, beside_neighbour=True),
    Departure(streamed=False, early=True, beside_neighbour=False),
    Departure(streamed=True, early=True, beside_neighbour=True),
)


async def probe_cancels(session: Session, departures: tuple[Departure, ...] = DEPARTURES) -> None:
    """Stops at the first orphan, which would cloud the probes after it."""
    if session.baseline.shared:
        session.untested("the release of cancelled requests: other clients use the server")
    elif not can_watch(session):
        if DEPARTURES[0] in departures:
            await _probe_by_capacity(session)
    else:
        for departure in departures:
            session.phase = f"cancel probe: {departure.words}"
            if can_watch(session, beside_others=departure.beside_neighbour) and not await _probe(session, departure):
                return


def _idle_allowance(session: Session) -> Allowance:
    """The server has answered since the load, so none of its prompts is still being prefilled."""
    return Allowance(session.profile.patience, session.baseline)


def _long_tokens(session: Session, seconds: float, prompt_tokens: int = 0) -> int:
    baseline = session.baseline
    room = (baseline.context or ASSUMED_CONTEXT) - prompt_tokens - 200
    return max(16, min(room, int(seconds / baseline.gap_s), session.profile.hunt.max_tokens or room))


def _leaver(session: Session, departure: Departure, lasts_s: float) -> tuple[Op, float]:
    """The request, and the time that it should take to reach its first token."""
    baseline = session.baseline
    words = (
        min(int(_PREFILL_S / baseline.prefill_s), (baseline.context or ASSUMED_CONTEXT) // 4) if departure.early else 8
    )
    words = min(words, session.profile.hunt.max_prompt_tokens or words)
    first_s = baseline.ttft_s + words * baseline.prefill_s
    cue = Cue("sent", delay=0.35 * first_s if departure.early else 1.5 * first_s + 8 * baseline.gap_s + 0.05)
    if departure.streamed and not departure.early:
        cue = Cue("token", count=3)
    tokens, prompt = _long_tokens(session, lasts_s, words), text.filler(random.Random(), words)
    return probes.long_generation(baseline, tokens, streamed=departure.streamed, prompt=prompt, leave=cue), first_s


async def _probe(session: Session, departure: Departure) -> bool:
    prober, allowance = session.prober, _idle_allowance(session)
    within_s, neighbours = allowance.release_s, []
    op, first_s = _leaver(session, departure, 2.5 * within_s)
    lasts_s = (op.max_tokens or 0) * session.baseline.gap_s
    if departure.streamed and not departure.early:
        # A write to the closed socket fails at once, so here even a short generation tells.
        within_s = min(within_s, max(_LEAST_TOLERANCE_S, lasts_s / 2))
    if lasts_s < within_s or not session.baseline.enforces("ignore_eos"):
        session.untested("slow release of cancelled requests: no generation here is sure to outlast the patience")
    if departure.beside_neighbour:
        neighbours.append(prober.start(probes.long_generation(session.baseline, _long_tokens(session, 4 * within_s))))
        with trio.move_on_after(allowance.first_token_s):
            await neighbours[0].output.wait()
    left = await prober.ask(op, allowance.first_token_s + 2 * first_s)
    if departure.early and op.leave and left.exchange.row.chunks:
        # The prefill was quicker than the baseline promised. Now its length is known.
        prefill_s = (left.exchange.row.first or 0) - left.exchange.row.sent
        again = replace(
            _leaver(session, departure, 2.5 * allowance.release_s)[0], leave=Cue("sent", delay=prefill_s / 4)
        )
        left = await prober.ask(again, allowance.first_token_s + 2 * first_s)
    row = left.exchange.row
    session.file(left)
    # Until the server has taken the request up, its gauges say nothing of it.
    await trio.sleep(max(0.03, row.sent + 1.3 * first_s - session.now()))
    held = await wait_for_release(session, within_s + 3 * first_s, others=len(neighbours)) if row.left else None
    if held and neighbours:
        await trio.sleep(_NEIGHBOUR_LINGERS_S)
    results = await prober.leave(*neighbours)
    if row.left and not held and not (departure.early and row.chunks):
        session.tested(f"release after a cancel: {departure.words}")
    if held and row.left:
        title = f"The server keeps working for a client that left ({departure.words})"
        _file(
            session, await objection(session, held, title, f"the client left {STAGE_WORDS[row.left]}"), [left, *results]
        )
    if (held or neighbours) and (still := await wait_for_release(session, allowance.release_s)):
        session.monitor.stuck += still.requests
        return False
    return held is None


def _file(session: Session, symptom: Symptom, results: list[Result]) -> None:
    visits = [SentOp(result.exchange.op, result.exchange.row) for result in results]
    at = visits[0].row.end or 0
    traffic = sorted(visits, key=lambda visit: visit.row.sent)
    session.ledger.add(Hit(symptom, at, visits[0], results[0].exchange, traffic, session.logbook.tail()))


async def _probe_by_capacity(session: Session) -> None:
    """Without gauges: as many streams must start after a wave of clients has left as did before."""
    baseline, within_s = session.baseline, _idle_allowance(session).release_s
    wave = min(16, session.profile.hunt.max_concurrency, max(4, int(schedule.peak(session.profile.load))))
    window_s = 0.5 + 2 * wave * baseline.ttft_s
    tokens = _long_tokens(session, 4 * (within_s + window_s))
    session.phase = "cancel probe: capacity"
    session.untested(f"release by stage, and orphans that leave {wave} slots free: the server shows no usable gauges")
    before, evidence = await _count_starts(session, wave, tokens, wave, window_s)
    if not before:
        return
    for way in ("streamed", "not streamed"):
        if way == "not streamed":
            leave = Cue("sent", delay=2 * baseline.ttft_s + 8 * baseline.gap_s + 0.1)
            op = probes.long_generation(baseline, tokens, streamed=False, leave=leave)
            evidence = [await probe.result() for probe in [session.prober.start(op) for _ in range(wave)]]
        after, _ = await _count_starts(session, wave, tokens, before, within_s + window_s)
        if after is not None and after < before:
            after, _ = await _count_starts(session, wave, tokens, before, window_s)
        if after is None:
            return
        if after < before:
            seen = f"{before} streams started at once; {within_s:.0f} s after {wave} clients had left, {after} did"
            title = f"Capacity does not come back after clients leave ({way})"
            _file(session, Symptom("orphan", "idle", title, RELEASE_PROMISE, seen), evidence)
            return
        session.tested(f"capacity after cancels: {way}")


async def _count_starts(
    session: Session, wave: int, tokens: int, enough: int, within_s: float
) -> tuple[int | None, list[Result]]:
    """Open long streams and leave them again. How many were generating at once; None if that cannot be told."""
    started = [session.prober.start(probes.long_generation(session.baseline, tokens)) for _ in range(wave)]
    with trio.move_on_after(within_s):
        while sum(probe.output.is_set() for probe in started) < enough:
            await trio.sleep(0.02)
    # One that was refused, or ended by itself, made room for another.
    count = None if any(probe.done.is_set() for probe in started) else sum(each.output.is_set() for each in started)
    return count, await session.prober.leave(*started)
