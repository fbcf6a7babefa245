"""The baseline: small requests, to learn who the server is, how fast it is and what it enforces."""

import random
from collections.abc import Awaitable, Callable
from math import inf
from statistics import median

import trio
from msgspec.structs import replace

from loadchaos import apis
from loadchaos.baseline import api_support, dialect
from loadchaos.baseline.adapters import learn_adapters
from loadchaos.baseline.features import bring_back, learn_features
from loadchaos.baseline.gauges import learn_gauges
from loadchaos.baseline.identity import identify, key_refused, launch
from loadchaos.baseline.learner import Learner, on_api, raise_if_unpaid
from loadchaos.baseline.past_turns import learn_reasoning_field
from loadchaos.baseline.reasoning import gap_of, learn_reasoning
from loadchaos.baseline.reasoning_habits import learn_limit_habits
from loadchaos.baseline.reasoning_switch import learn_switch
from loadchaos.checks import budget
from loadchaos.checks.cache.cache_trials import learn_cache
from loadchaos.checks.reply.envelope import KEY_STATUSES
from loadchaos.data.baseline import Baseline, Feature, Habit
from loadchaos.data.errors import InconclusiveError, ServerDownError
from loadchaos.data.events import BaselineEnded, NeverAnswered, Probed, Serving
from loadchaos.data.exchange import Exchange, answered, describe_failure, timed_out
from loadchaos.data.op import Api
from loadchaos.data.profile import Profile
from loadchaos.drive.pool.pool import WorkerPool
from loadchaos.gateway import baseline as gateway
from loadchaos.judge.history import History
from loadchaos.judge.patience import tries_to_reach_all
from loadchaos.target import identity
from loadchaos.target.target import Target
from loadchaos.traffic import per_api, probes, schedule
from loadchaos.traffic.features import is_unsupported
from loadchaos.traffic.fit import named_apis, named_models, wanted_apis
from loadchaos.traffic.known import COUNTED

_MORE_PAIRS, _AGREEING_PAIRS = 8, 2
_COLD_START_S = 120.0
"""Some servers load the model at the first request."""
_FIRST_TRIES = 6
_UNAUTHORIZED = 401
_LEAST_BUDGET_S, _AMPLE_S, _SHORT_RUN_SHARE, _LONG_RUN_SHARE = 20.0, 60.0, 0.5, 0.15
"""The baseline may take the larger share of a run until that is ample, and the smaller share of a long run."""
_COUNTING_SHARE = 0.05
"""The share of the remaining time that may go to one timed request."""


def budget_s(profile: Profile) -> float:
    """How long the baseline may take. A run that ends by a count, or with its scripts, sets no limit."""
    load = profile.load
    is_timed = load.duration or (profile.mode == "load" and profile.workloads)
    seconds = schedule.duration_s(load) if is_timed else inf
    ample_s = _AMPLE_S * max(1, len(set(named_apis(profile)).intersection(apis.CONVERSING)))
    return max(_LEAST_BUDGET_S, min(ample_s, _SHORT_RUN_SHARE * seconds), _LONG_RUN_SHARE * seconds)


async def learn(target: Target, history: History, pool: WorkerPool, *, may_put_off: bool = False) -> list[str]:
    """Returns the features that are left to be tried beside the load, where `may_put_off` allows that."""
    profile = target.profile
    if profile.upstream.port:
        await gateway.learn(target, history, pool)
        return []
    if profile.target.launch:
        await launch(target)
    target.status.phase = "baseline"
    listed = await identify(target)
    main = Learner(target, history, target.baseline.model)
    first = await _first_answer(main)
    if not answered(first):
        _raise_if_misdirected(target, first, listed=listed)
        history.append(NeverAnswered(history.now(), first, target.log.tail()))
        raise ServerDownError
    if not history.view.is_serving:
        history.append(Serving(history.now()))
    began = history.now()
    deadline = began + budget_s(profile)
    at_start, scraped_at = await target.monitor.discover(), history.now()
    await _learn_model(main, first, deadline, pool)
    # It is judged only now, since the server's habits decide what its counts mean.
    history.append(Probed(history.now(), first))
    if profile.probes or profile.require:
        status = await target.monitor.health()
        target.learn_feature(
            "health", Feature("enforced") if status == 200 else Feature("absent", f"HTTP {status or 'timeout'}")
        )
    await learn_adapters(target, history)
    crowding = target.monitor.crowding()
    others = await _learn_other_models(target, history, pool, deadline)
    if may_put_off := may_put_off and not others:
        deadline = began + max(budget.LEAST_S, budget.BASELINE_SHARE * (profile.load.duration or inf))
    put_off = await learn_features([main, *others], pool, deadline, may_put_off=may_put_off)
    if profile.probes or "gauges" in profile.require:
        await learn_gauges(target, history, at_start, scraped_at)
    await learn_cache(target, history)
    if history.judge.has_held_failures:
        await target.confirm_alive()
    history.append(BaselineEnded(history.now(), crowding))
    return put_off


async def _learn_other_models(target: Target, history: History, pool: WorkerPool, deadline: float) -> list[Learner]:
    main, learners = target.baseline, []
    models = named_models(target.profile, main)
    page = await target.prober.get(target.address.url("/v1/models"), 15) if models else None
    entries = identity.read_models(page.text) if page else {}
    for model in models:
        target.status.phase = f"baseline: {model}"
        learner, others, is_adapter = Learner(target, history, model), target.baseline.others, model in main.adapters
        if not is_adapter:
            context = identity.sizes(entries.get(model, {}), {}).get("context") or main.context
            own = Baseline(model=model, models=main.models, software=main.software, context=context)
            target.learn(others=others | {model: own})
        first = await (learner.ask(probes.ping(main)) if is_adapter else _first_answer(learner))
        if not answered(first):
            if any(workload.model == model for workload in target.profile.workloads):
                words = describe_failure(first)
                raise InconclusiveError(f"the server refuses the model {model!r} of a workload: {words}")
            target.learn(others=others)  # The requests that name it are sent as they were written, and judged.
        elif not is_adapter:
            await _learn_model(learner, first, deadline, pool)
            learners.append(learner)
    return learners


def _wanted_apis(learner: Learner) -> list[Api]:
    return wanted_apis(learner.target.profile, learner.model, learner.target.baseline.model)


async def _first_answer(learner: Learner) -> Exchange:
    """The first reply, through the first API that the model has. If none comes, it is the first API's failure.

    Those that the profile does not use are tried too, so that the user can be told what the server has.
    """
    wanted, failures = _wanted_apis(learner), dict[Api, Exchange]()
    for api in dict.fromkeys([*wanted, *map(per_api.probed_as, apis.APIS)]):
        learner.learn(api=api, limit_field="", dialects={}, features={})
        exchange = await _first_answer_through(learner)
        if answered(exchange):
            for absent, failure in failures.items():
                api_support.note_absence(learner, absent, failure)
            return exchange
        failures[api] = exchange
        if api == wanted[0] and (not _is_turned_down(exchange) or exchange.row.status in KEY_STATUSES):
            break
    learner.learn(api=wanted[0])
    return failures[wanted[0]]


async def _first_answer_through(learner: Learner) -> Exchange:
    """If no reply comes, this is the failure of the usual request."""
    exchange = await _ask_until_it_serves(learner)
    if answered(exchange) or not exchange.reply.error or exchange.row.status == _UNAUTHORIZED:
        return exchange
    if await dialect.find_a_way_in(learner):
        return await _ask_until_it_serves(learner)
    return exchange


async def _ask_until_it_serves(learner: Learner) -> Exchange:
    target = learner.target
    within_s = target.profile.patience.first_token or _COLD_START_S
    for attempt in range(1, _FIRST_TRIES * tries_to_reach_all(target.profile.target.replicas) + 1):
        exchange = await target.prober.ask(learner.addressed(probes.counting(learner.baseline)), within_s)
        raise_if_unpaid(exchange)
        if answered(exchange) or timed_out(exchange) or _is_turned_down(exchange):
            break
        await trio.sleep(min(10, max(exchange.retry_after, 0.15 * attempt)))
    return exchange


def _is_turned_down(exchange: Exchange) -> bool:
    """Whether the same request would get the same answer however often it was sent."""
    error = exchange.reply.error
    return error is not None and exchange.row.outcome != "shed" and (300 <= error.code < 400 or is_unsupported(error))


def _raise_if_misdirected(target: Target, exchange: Exchange, *, listed: bool) -> None:
    """A wrong key, model or URL is the user's to mend, and says nothing about the server."""
    root, baseline, words = target.address.root, target.baseline, describe_failure(exchange)
    error, status = exchange.reply.error, exchange.row.status
    if status in KEY_STATUSES:
        raise key_refused(target, words)
    if error and (300 <= error.code < 500 or error.code == 501):
        if baseline.models and baseline.model not in baseline.models:
            served = ", ".join(baseline.models[:10])
            raise InconclusiveError(f"the server refuses the model {baseline.model!r} ({words}). It serves: {served}")
        api = exchange.op.api
        raise InconclusiveError(f"{root}{apis.path_of(api)} refuses a plain {api} request ({words})")
    if not listed and status < 500 and not timed_out(exchange):
        raise InconclusiveError(f"{root} does not answer as an OpenAI-compatible server ({words})")


async def _learn_model(learner: Learner, first: Exchange, deadline: float, pool: WorkerPool) -> None:
    own = learner.baseline.api
    if apis.APIS[own].generates:
        learner.learn(gap_s=gap_of(first) or learner.baseline.gap_s)
        if await learn_switch(learner, deadline):
            switched = await _first_answer_through(learner)
            first = switched if answered(switched) else first
        await _outliving_a_crash(learner, pool, dialect.learn_dialect)
    if own != apis.DEFAULT:
        await api_support.learn_served(learner, own, first)
    if apis.APIS[own].generates:
        await learn_reasoning(learner, first, deadline)
        await learn_limit_habits(learner, first)
        await _learn_pace(learner, first, deadline)
    for api in _wanted_apis(learner):
        is_open = api != own and api not in learner.baseline.features
        if is_open and (learner.target.profile.probes or api in named_apis(learner.target.profile)):
            await api_support.discover(learner, api)
            await _learn_switched_reasoning(learner, api, deadline)
    if learner.target.profile.probes and apis.APIS[own].generates:
        for api in dict.fromkeys([own, *per_api.conversing(learner.baseline)]):
            await _outliving_a_crash(on_api(learner, api), pool, learn_reasoning_field)


async def _learn_switched_reasoning(learner: Learner, api: Api, deadline: float) -> None:
    """On a further API, whose requests may ask for more thinking than those of the baseline's own."""
    through, room = on_api(learner, api), learner.baseline.reasoning_tokens
    if learner.baseline.enforces(api) and apis.APIS[api].templated and await learn_switch(through, deadline):
        await learn_reasoning(through, await _first_answer_through(through), deadline)
        learner.learn(reasoning_tokens=max(room, learner.baseline.reasoning_tokens))


async def _outliving_a_crash(learner: Learner, pool: WorkerPool, step: Callable[[Learner], Awaitable[None]]) -> None:
    """The crash is a finding. If the server can be started again, the baseline goes on without this step."""
    try:
        await step(learner)
    except ServerDownError:
        if not await bring_back(learner, pool):
            raise


async def _learn_pace(learner: Learner, first: Exchange, deadline: float) -> None:
    """Each request goes alone, since this is the speed of the idle server."""
    profile, history, baseline, asked = learner.target.profile, learner.history, learner.baseline, []
    if baseline.reasoning_tokens > _COUNTING_SHARE * learner.tokens_until(deadline):
        baseline = replace(baseline, reasoning_tokens=0)  # The first thoughts show the speed as well as an answer.
    for streamed in (True, False, True) if profile.probes else ():
        asked.append(await learner.ask(probes.counting(baseline, streamed=streamed)))
        history.append(Probed(history.now(), asked[-1]))
    symptoms = [symptom for each in asked for symptom in history.view.symptoms_of(each)]
    completed = [each for each in asked if each.row.outcome == "completed"] or [first]
    streams = [each for each in completed if each.row.first] or [first]
    ttft_s = max(1e-3, min((each.row.first or each.row.end or 0) - each.row.sent for each in streams))
    gap_s = max(1e-4, median(gap_of(each) or baseline.gap_s for each in streams))
    learner.learn(ttft_s=ttft_s, gap_s=gap_s, prefill_s=ttft_s / 32)
    _learn_usage(learner, first, completed, streams)
    if asked and all(symptom.confidence == "hint" for symptom in symptoms):
        counts = all(COUNTED in each.reply.first.content for each in asked)
        counts = counts and not baseline.why_not_greedy  # A sampled answer may be worded in any way.
        learner.add_canary(probes.counting(baseline), COUNTED if counts else "")
    counted = learner.baseline.prompt_tokens
    if profile.probes and counted.get("chat") != counted.get("chat, not streamed", counted.get("chat")):
        await _compare_more_prompt_counts(learner)
    if profile.probes:
        # The words are new in each run, since a cached prompt would make prefill look free.
        row = (await learner.ask(probes.prefill(baseline, random.getrandbits(32)))).row
        waited_s = (row.first or row.end or 0) - row.sent
        learner.learn(prefill_s=max(waited_s - ttft_s, waited_s / 4, 1e-3) / probes.PREFILL_TOKENS)


async def _compare_more_prompt_counts(learner: Learner) -> None:
    """A server that always counts a stream's prompt differently has a habit. One that does so at times has a fault."""
    agreed = 0
    for number in range(_MORE_PAIRS):
        ops = (probes.small(learner.baseline, f"Say {number}.", 1, streamed=way) for way in (True, False))
        streamed, whole = [(await learner.ask(op)).row.prompt_tokens for op in ops]
        if (agreed := agreed + (0 < streamed == whole)) == _AGREEING_PAIRS:
            learner.learn("counts-prompts-alike")
            return


def _learn_usage(learner: Learner, first: Exchange, completed: list[Exchange], streams: list[Exchange]) -> None:
    counted = [each for each in (first, *completed) if not each.row.estimated]
    if not learner.baseline.refuses("usage"):
        in_streams = len(counted) > len(completed) / 2 and any(not each.row.estimated for each in (first, *streams))
        # A request that failed says nothing of the counts.
        whole_replies = [each for each in (first, *completed) if not apis.promises_of(each.op).streamed]
        in_whole = not whole_replies or any(not each.row.estimated for each in whole_replies)
        given = in_streams and in_whole
        learner.learn_feature("usage", Feature("enforced") if given else Feature("accepted", "no token counts came"))
    seen: dict[Habit, bool] = {"counts-right": bool(counted), "sends-done": any(each.reply.done for each in streams)}
    prompt_tokens = {"chat": first.row.prompt_tokens} if first.row.prompt_tokens else {}
    whole = (each.row.prompt_tokens for each in completed if not apis.promises_of(each.op).streamed)
    if tokens := next(whole, 0):
        prompt_tokens["chat, not streamed"] = tokens
    learner.learn(*(habit for habit, has in seen.items() if has), prompt_tokens=prompt_tokens)
