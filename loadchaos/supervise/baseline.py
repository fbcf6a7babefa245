"""The baseline: small requests, one at a time, to learn who the server is and how fast."""

import random
from statistics import median
from typing import Any

import trio

from loadchaos.apis.frames import read_refusal
from loadchaos.check.reply.envelope import KEY_STATUSES
from loadchaos.check.server.ledger import Hit
from loadchaos.data.baseline import Feature, FeatureName
from loadchaos.data.errors import InconclusiveError
from loadchaos.data.exchange import Exchange, clip
from loadchaos.data.finding import SentOp, Symptom
from loadchaos.data.op import Op
from loadchaos.plan import probes
from loadchaos.plan.fit import wanted_features
from loadchaos.plan.recipe import ASSUMED_CONTEXT
from loadchaos.supervise import vitals
from loadchaos.supervise.features import ask_patiently, learn_features
from loadchaos.supervise.gauges import learn_gauges
from loadchaos.supervise.prober import Result
from loadchaos.supervise.session import Session
from loadchaos.target import identity

_PAGE_S = 15.0
_COLD_START_S = 120.0
"""Some servers load the model at the first request."""
_FIRST_TRIES = 6
_MOST_REASONING = 8192


async def learn(session: Session) -> None:
    profile, baseline = session.profile, session.baseline
    if profile.target.launch:
        session.phase = "waiting for the launched server"
        if (await session.prober.get(session.address.url("/v1/models"), 2)).status:
            raise InconclusiveError(
                f"something already answers at {session.address.root}; stop it, or remove target.launch"
            )
        await session.server.launch()
    session.phase = "baseline"
    listed = await _identify(session)
    first = await _first_answer(session, listed=listed)
    session.logbook.watching = True
    await session.monitor.discover()
    at_start = session.monitor.last, session.run.probes.prompt_tokens
    await _learn_reasoning(session, first)
    await _learn_pace(session, first)
    session.crowding_at_baseline = session.crowding()
    for model in {workload.model for workload in profile.workloads} - {"", baseline.model}:
        if error := (
            await ask_patiently(session, Op(probes.ping(baseline).body | {"model": model}))
        ).exchange.reply.error:
            raise InconclusiveError(f"the server refuses the model {model!r} of a workload: {error.message}")
    wanted = wanted_features(profile)
    await learn_features(session, wanted)
    if profile.probes or "gauges" in wanted:
        await learn_gauges(session, *at_start)
    if session.ledger.held:
        await vitals.confirm_alive(session)
    session.ledger.healthy_since = session.now()
    for name in profile.require:
        if not baseline.enforces(name):
            session.ledger.add(Hit(_missing(name, baseline.features.get(name)), session.now(), traffic=[]))


def _missing(name: FeatureName, found: Feature | None) -> Symptom:
    seen = f"{found.support}: {found.why}" if found else "it could not be probed"
    return Symptom("slo", f"require {name}", f"The required feature {name} is missing", f"{name} is enforced.", seen)


async def _identify(session: Session) -> bool:
    """Learn the model, the software and the context length. Returns whether /v1/models lists anything."""
    target, baseline, root = session.profile.target, session.baseline, session.address.root
    page = await session.prober.get(session.address.url("/v1/models"), _PAGE_S)
    if not page.status:
        raise InconclusiveError(f"cannot reach {root}: {page.trouble}. Is the server up, and the URL right?")
    if 300 <= page.status < 400:
        raise InconclusiveError(f"{root} redirects to {page.text}; redirects are not followed, so name the final URL")
    models = identity.read_models(page.text) if page.status == 200 else {}
    baseline.models, baseline.model = list(models)[:50], target.model or next(iter(models), "")
    if not baseline.model:
        words = f"HTTP {page.status}: {clip(read_refusal(page.text.encode()).message, 200)}"
        if page.status in KEY_STATUSES:
            raise _key_refused(session, words)
        if page.status < 500:
            raise InconclusiveError(f"{root}/v1/models lists no model ({words}). Check the URL's path, or give --model")
        baseline.model = "default"
    entry: dict[str, Any] = models.get(baseline.model) or next(iter(models.values()), {})
    info = identity.read_object((await session.prober.get(session.address.url(identity.info_path(entry)), 5)).text)
    baseline.software = identity.software(entry, info)
    baseline.context = target.context or identity.context_length(entry, info)
    return bool(models)


def _key_refused(session: Session, words: str) -> InconclusiveError:
    return InconclusiveError(
        f"the server refuses the key ({words}). Set {session.profile.target.api_key_env} to a valid one"
    )


async def _first_answer(session: Session, *, listed: bool) -> Exchange:
    baseline, within_s = session.baseline, session.profile.patience.first_token or _COLD_START_S
    for attempt in range(1, _FIRST_TRIES * vitals.tries_to_reach_all(session) + 1):
        result = await session.prober.ask(probes.counting(baseline), within_s)
        exchange, error = result.exchange, result.exchange.reply.error
        if result.answered:
            session.file(result)
            return exchange
        if error and error.code in (400, 422) and not baseline.refuses("usage"):
            baseline.features["usage"] = Feature("refused", error.message)
        elif result.timed_out or (error and 300 <= error.code < 500 and error.code != 429):
            break
        else:
            await trio.sleep(min(10, max(exchange.retry_after, 0.15 * attempt)))
    raise _unusable(session, result, listed=listed)


def _unusable(session: Session, result: Result, *, listed: bool) -> Exception:
    """Why not one request was answered: a finding if the server is to blame, and otherwise a plain message."""
    exchange, root, baseline = result.exchange, session.address.root, session.baseline
    error, status = exchange.reply.error, exchange.row.status
    words = f"HTTP {status}: {clip(error.message, 300)}" if error else exchange.trouble or clip(exchange.raw, 200)
    if status in KEY_STATUSES:
        return _key_refused(session, words)
    if error and 300 <= error.code < 500:
        if baseline.models and baseline.model not in baseline.models:
            served = ", ".join(baseline.models[:10])
            return InconclusiveError(f"the server refuses the model {baseline.model!r} ({words}). It serves: {served}")
        return InconclusiveError(f"{root}/v1/chat/completions refuses a plain chat request ({words})")
    if not listed and (status < 500 and not result.timed_out):
        return InconclusiveError(f"{root} does not answer as an OpenAI-compatible server ({words})")
    symptom = result.symptom or Symptom(
        "server-error", "outage", f"Every request fails: {clip(words, 100)}", "A valid request is answered.", words
    )
    if result.timed_out:
        seen = f"no output for {(exchange.row.end or 0) - exchange.row.sent:.0f} s to the first request"
        symptom = Symptom(
            "hang", "hang", "The server accepts requests and finishes none", "A request is answered.", seen
        )
    visit = SentOp(exchange.op, exchange.row)
    return vitals.Down(Hit(symptom, exchange.row.end or 0, visit, exchange, [visit], session.logbook.tail()))


async def _learn_reasoning(session: Session, first: Exchange) -> None:
    """Without a budget for it, every reply would end inside the reasoning, and `length` would excuse it."""
    baseline, choice = session.baseline, first.reply.first
    aloud = choice.content.lstrip().startswith(("<think>", "[THINK]"))
    unseen = choice.finish == "length" and not (choice.content or choice.reasoning)
    if not (choice.reasoning or aloud or unseen):
        baseline.features["reasoning"] = Feature("absent", "the model does not think before it answers")
        return
    baseline.habits |= {"thinks-aloud"} if aloud else {"thinks-unseen"} if unseen else set()
    baseline.features["reasoning"] = Feature("enforced")
    if session.profile.probes:
        most = baseline.reasoning_tokens = min(_MOST_REASONING, (baseline.context or ASSUMED_CONTEXT) // 2)
        session.phase, baseline.gap_s = "baseline: reasoning", _gap_s(first) or baseline.gap_s
        tasks = ("Name a colour.", "Describe a ticket as a short JSON object with two fields.")
        spent = max(
            [(await ask_patiently(session, probes.small(baseline, task, 0))).exchange.row.tokens for task in tasks]
        )
        # A power of two, so that one seed plans the same requests from one run to the next.
        baseline.reasoning_tokens = min(most, max(128, 1 << (2 * spent).bit_length()))


def _gap_s(exchange: Exchange) -> float | None:
    row = exchange.row
    return ((row.end or 0) - row.first) / (row.tokens - 1) if row.first and row.tokens > 3 else None


async def _learn_pace(session: Session, first: Exchange) -> None:
    baseline, results = session.baseline, []
    for streamed in (True, False, True) if session.profile.probes else ():
        results.append(result := await ask_patiently(session, probes.counting(baseline, streamed=streamed)))
        session.file(result)
    answered = [each.exchange for each in results if each.exchange.row.outcome == "completed"] or [first]
    streams = [each for each in answered if each.row.first] or [first]
    baseline.ttft_s = max(1e-3, min((each.row.first or each.row.end or 0) - each.row.sent for each in streams))
    baseline.gap_s = max(1e-4, median(_gap_s(each) or baseline.gap_s for each in streams))
    baseline.prefill_s = baseline.ttft_s / 32
    counted = [each.row.tokens for each in (first, *answered) if not each.row.estimated]
    if not baseline.refuses("usage"):
        given = len(counted) > len(answered) / 2 and any(not each.row.estimated for each in (first, *streams))
        whole = any(not each.row.estimated for each in answered if not each.op.streamed) or not results
        baseline.features["usage"] = (
            Feature("enforced") if given and whole else Feature("accepted", "no token counts came")
        )
    baseline.habits |= {"counts-right"} if counted else set()
    baseline.habits |= {"sends-done"} if any(each.reply.done for each in streams) else set()
    baseline.prompt_tokens |= {"chat": first.row.prompt_tokens} if first.row.prompt_tokens else {}
    if results and not any(result.symptom and result.symptom.confidence != "hint" for result in results):
        counts = all(probes.COUNTED in result.exchange.reply.first.content for result in results)
        session.canaries.append((probes.counting(baseline), probes.COUNTED if counts else ""))
    if session.profile.probes:
        # New words each run: a cached prompt would make prefill look free.
        row = (await ask_patiently(session, probes.prefill(baseline, random.getrandbits(32)))).exchange.row
        waited = (row.first or row.end or 0) - row.sent
        baseline.prefill_s = max(waited - baseline.ttft_s, waited / 4, 1e-3) / probes.PREFILL_TOKENS
    health = await session.monitor.health() if session.profile.probes or session.profile.require else None
    if health is not None:
        baseline.features["health"] = (
            Feature("enforced") if health == 200 else Feature("absent", f"HTTP {health or 'timeout'}")
        )
