"""Are the silent requests lost, or only waiting?"""

import trio

from loadchaos.checks.liveness import alive_trials
from loadchaos.checks.liveness.silence import SNAPSHOT_S, Silences
from loadchaos.data import events
from loadchaos.data.exchange import answered
from loadchaos.data.record import Incident
from loadchaos.drive.messages import Abort
from loadchaos.drive.pool.pool import WorkerPool
from loadchaos.judge.history import History
from loadchaos.target.target import Target


def pause_for(history: History, pool: WorkerPool, silences: list[events.Silence]) -> None:
    """With no new requests, a request that was merely passed over gets its turn."""
    if not history.judge.find_check(Silences).suspects:
        pool.pause()
        if pool.sending:
            history.note(Incident(history.now(), "pause", f"Load paused: request {silences[0].key} is silent"))
    history.append(events.FellSilent(history.now(), silences))


def resume(history: History, pool: WorkerPool) -> None:
    history.append(events.MovedAgain(history.now()))
    pool.resume()


async def ping_beside_silence(target: Target, history: History, pool: WorkerPool, *, all_silent: bool) -> None:
    """If a new request is served, the silent ones are lost. If it is not, the server may be."""
    ping = await target.ping()
    await trio.sleep(2 * SNAPSHOT_S)
    if not (lost := history.judge.find_check(Silences).still_silent(ping, history.now(), all_silent=all_silent)):
        return
    history.append(events.StayedSilent(history.now(), lost, answered(ping)))
    # With no answer to the ping, a request that has had no output may only be waiting on a server that is full.
    failed = [silence.key for silence in lost if answered(ping) or (silence.chunks and not silence.may_be_held_back)]
    pool.tell(Abort(failed, blame=True))
    if not answered(ping):
        pool.tell(Abort(is_cleanup=True))
    await trio.sleep(SNAPSHOT_S / 2)  # The workers need this long to report that those requests have ended.
    await alive_trials.confirm_alive(target, history)
    history.append(events.LoadResumed(history.now()))
    pool.resume()
