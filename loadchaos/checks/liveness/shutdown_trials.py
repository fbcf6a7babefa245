"""What becomes of open streams when the server is told to shut down?"""

import trio

from loadchaos.actions.actions import Actions
from loadchaos.checks.liveness.process_faults import ended_early
from loadchaos.data.events import ShutdownWatched
from loadchaos.data.op import Op
from loadchaos.data.record import Incident
from loadchaos.judge.history import History
from loadchaos.target.target import Target
from loadchaos.traffic import probes
from loadchaos.traffic.sizes import context_of

_SHORT_S, _LONG_S = 0.7, 6.0
"""How long the streams would go on after the signal. A server that waits for only a moment finishes the short ones."""
_PAIRS = 2


def _stream(target: Target, seconds: float) -> Op:
    baseline = target.baseline
    # All of them must fit a context that the slots share.
    most = min(context_of(baseline) // (2 * _PAIRS), target.profile.hunt.max_tokens or context_of(baseline))
    return probes.long_generation(baseline, min(most, max(16, int(seconds / baseline.gap_s))))


async def terminate(target: Target, history: History, actions: Actions) -> None:
    if target.process.top() is None:
        return
    starting_s = 0.3 + 2 * _PAIRS * target.baseline.ttft_s
    short, long = (_stream(target, starting_s + seconds) for seconds in (_SHORT_S, _LONG_S))
    clients = [target.prober.start(op) for op in (long, short) * _PAIRS]
    with trio.move_on_after(target.allowance().first_token_s):
        await clients[0].output.wait()
    with trio.move_on_after(starting_s):  # A server with few slots keeps the others in its queue.
        for client in clients:
            await client.output.wait()
    signalled_at, seen = history.now(), None
    try:
        async with actions.injected("terminate", to="top"):
            with trio.move_on_after(_PAIRS * target.patience_s(long)):
                for client in clients:
                    await client.done.wait()
            exchanges = await target.prober.leave(*clients)
            seen = ShutdownWatched(history.now(), signalled_at, exchanges, log=target.log.tail())
        history.note(Incident(history.now(), "restart", "Restarted after the injected fault"))
        if any(map(ended_early, seen.exchanges)):
            seen.control = await target.ask(long)
    finally:
        if seen:
            seen.at = history.now()
            history.append(seen)
