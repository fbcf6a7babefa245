"""The baseline: small requests, one at a time, to learn who the server is and how fast."""

import random
from statistics import median

import trio

from loadchaos import apis
from loadchaos.check.reply.envelope import KEY_STATUSES
from loadchaos.check.server.liveness import answered, describe_failure, timed_out
from loadchaos.check.server.patience import tries_to_reach_all
from loadchaos.data.baseline import Feature, Habit
from loadchaos.data.errors import InconclusiveError
from loadchaos.data.events import BaselineEnded, NeverAnswered, Probed, Serving
from loadchaos.data.exchange import Exchange
from loadchaos.experiments import liveness
from loadchaos.experiments.features import ask_patiently, learn_features
from loadchaos.experiments.gauges import learn_gauges
from loadchaos.experiments.identity import identify, key_refused, launch
from loadchaos.plan import probes
from loadchaos.plan.fit import wanted_features
from loadchaos.plan.known import COUNTED
from loadchaos.plan.sizes import context_of
from loadchaos.pool.pool import WorkerPool
from loadchaos.store.history import History
from loadchaos.target.target import Target

_COLD_START_S = 120.0
"""Some servers load the model at the first request."""
_FIRST_TRIES = 6
_MOST_REASONING = 8192


async def learn(target: Target, history: History, pool: WorkerPool) -> None:
    profile = target.profile
    if profile.target.launch:
        await launch(target)
    target.status.phase = "baseline"
    listed = await identify(target)
    first = await _first_answer(target, history, listed=listed)
    at_start, scraped_at = await target.monitor.discover(), history.now()
    await _learn_reasoning(target, first)
    await _learn_pace(target, history, first)
    crowding = target.monitor.crowding()
    for model in {workload.model for workload in profile.workloads} - {"", target.baseline.model}:
        if error := (await ask_patiently(target, apis.with_model(probes.ping(target.baseline), model))).reply.error:
            raise InconclusiveError(f"the server refuses the model {model!r} of a workload: {error.message}")
    wanted = wanted_features(profile)
    await learn_features(target, history, pool, wanted)
    if profile.probes or "gauges" in wanted:
        await learn_gauges(target, history, at_start, scraped_at)
    if history.state.ledger.held:
        await liveness.confirm_alive(target, history)
    history.append(BaselineEnded(history.now(), crowding))


async def _first_answer(target: Target, history: History, *, listed: bool) -> Exchange:
    within_s = target.profile.patience.first_token or _COLD_START_S
    for attempt in range(1, _FIRST_TRIES * tries_to_reach_all(target.profile.target.replicas) + 1):
        exchange = await target.prober.ask(probes.counting(target.baseline), within_s)
        if answered(exchange):
            history.append(Serving(history.now()))
            history.append(Probed(history.now(), exchange))
            return exchange
        error = exchange.reply.error
        if error and error.code in (400, 422) and not target.baseline.refuses("usage"):
            target.learn_feature("usage", Feature("refused", error.message))
        elif timed_out(exchange) or (error and 300 <= error.code < 500 and error.code != 429):
            break
        else:
            await trio.sleep(min(10, max(exchange.retry_after, 0.15 * attempt)))
    _raise_if_misdirected(target, exchange, listed=listed)
    history.append(NeverAnswered(history.now(), exchange, target.log.tail()))
    raise liveness.ServerDownError


def _raise_if_misdirected(target: Target, exchange: Exchange, *, listed: bool) -> None:
    """A wrong key, model or URL is the user's to mend, and says nothing about the server."""
    root, baseline, words = target.address.root, target.baseline, describe_failure(exchange)
    error, status = exchange.reply.error, exchange.row.status
    if status in KEY_STATUSES:
        raise key_refused(target, words)
    if error and 300 <= error.code < 500:
        if baseline.models and baseline.model not in baseline.models:
            served = ", ".join(baseline.models[:10])
            raise InconclusiveError(f"the server refuses the model {baseline.model!r} ({words}). It serves: {served}")
        raise InconclusiveError(f"{root}{apis.path_of(exchange.op.api)} refuses a plain chat request ({words})")
    if not listed and status < 500 and not timed_out(exchange):
        raise InconclusiveError(f"{root} does not answer as an OpenAI-compatible server ({words})")


async def _learn_reasoning(target: Target, first: Exchange) -> None:
    """Without a budget for it, every reply would end inside the reasoning, and `length` would excuse it."""
    choice = first.reply.first
    aloud = choice.content.lstrip().startswith(("<think>", "[THINK]"))
    unseen = choice.finish == "length" and not (choice.content or choice.reasoning)
    if not (choice.reasoning or aloud or unseen):
        target.learn_feature("reasoning", Feature("absent", "the model does not think before it answers"))
        return
    if aloud or unseen:
        target.learn("thinks-aloud" if aloud else "thinks-unseen")
    target.learn_feature("reasoning", Feature("enforced"))
    if target.profile.probes:
        target.status.phase = "baseline: reasoning"
        most = min(_MOST_REASONING, context_of(target.baseline) // 2)
        target.learn(reasoning_tokens=most, gap_s=_gap_s(first) or target.baseline.gap_s)
        tasks = ("Name a colour.", "Describe a ticket as a short JSON object with two fields.")
        spent = max(
            [(await ask_patiently(target, probes.small(target.baseline, task, 0))).row.tokens for task in tasks]
        )
        # It is a power of two, so that one seed plans the same requests from one run to the next.
        target.learn(reasoning_tokens=min(most, max(128, 1 << (2 * spent).bit_length())))


def _gap_s(exchange: Exchange) -> float | None:
    row = exchange.row
    return ((row.end or 0) - row.first) / (row.tokens - 1) if row.first and row.tokens > 3 else None


async def _learn_pace(target: Target, history: History, first: Exchange) -> None:
    profile, asked = target.profile, []
    for streamed in (True, False, True) if profile.probes else ():
        asked.append(await ask_patiently(target, probes.counting(target.baseline, streamed=streamed)))
        history.append(Probed(history.now(), asked[-1]))
    symptoms = [symptom for each in asked for symptom in history.state.symptoms_of(each)]
    completed = [each for each in asked if each.row.outcome == "completed"] or [first]
    streams = [each for each in completed if each.row.first] or [first]
    ttft_s = max(1e-3, min((each.row.first or each.row.end or 0) - each.row.sent for each in streams))
    gap_s = max(1e-4, median(_gap_s(each) or target.baseline.gap_s for each in streams))
    target.learn(ttft_s=ttft_s, gap_s=gap_s, prefill_s=ttft_s / 32)
    _learn_usage(target, first, completed, streams)
    if asked and all(symptom.confidence == "hint" for symptom in symptoms):
        counts = all(COUNTED in each.reply.first.content for each in asked)
        target.canaries.append((probes.counting(target.baseline), COUNTED if counts else ""))
    if profile.probes:
        # The words are new in each run, since a cached prompt would make prefill look free.
        row = (await ask_patiently(target, probes.prefill(target.baseline, random.getrandbits(32)))).row
        waited_s = (row.first or row.end or 0) - row.sent
        target.learn(prefill_s=max(waited_s - ttft_s, waited_s / 4, 1e-3) / probes.PREFILL_TOKENS)
    if profile.probes or profile.require:
        status = await target.monitor.health()
        target.learn_feature(
            "health", Feature("enforced") if status == 200 else Feature("absent", f"HTTP {status or 'timeout'}")
        )


def _learn_usage(target: Target, first: Exchange, completed: list[Exchange], streams: list[Exchange]) -> None:
    counted = [each for each in (first, *completed) if not each.row.estimated]
    if not target.baseline.refuses("usage"):
        in_streams = len(counted) > len(completed) / 2 and any(not each.row.estimated for each in (first, *streams))
        in_whole = any(not apis.promises_of(each.op).streamed for each in counted) or not target.profile.probes
        given = in_streams and in_whole
        target.learn_feature("usage", Feature("enforced") if given else Feature("accepted", "no token counts came"))
    seen: dict[Habit, bool] = {"counts-right": bool(counted), "sends-done": any(each.reply.done for each in streams)}
    prompt_tokens = {"chat": first.row.prompt_tokens} if first.row.prompt_tokens else {}
    target.learn(*(habit for habit, has in seen.items() if has), prompt_tokens=prompt_tokens)
