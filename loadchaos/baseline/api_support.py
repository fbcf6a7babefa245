"""Which APIs does the server have, and how does each count tokens and mark a cut?"""

from loadchaos import apis
from loadchaos.baseline import dialect, vectors
from loadchaos.baseline.learner import Learner, on_api
from loadchaos.data.baseline import Feature
from loadchaos.data.events import FeatureTried, Probed
from loadchaos.data.exchange import Exchange, answered
from loadchaos.data.op import Api, Op
from loadchaos.judge.cuts import CUTS, is_at_limit
from loadchaos.judge.feature_verdicts import ENFORCED, is_served
from loadchaos.traffic import per_api, probes
from loadchaos.traffic.features import is_unsupported
from loadchaos.traffic.fit import named_apis
from loadchaos.traffic.known import encoded, question

_LONG_TASK, _LIMIT, _MORE_TOKENS = "Count from 1 to 100, separated by commas.", 16, 3
_NO_SUCH_API = (404, 405, 501)


def note_absence(learner: Learner, api: Api, exchange: Exchange) -> None:
    learner.record(FeatureTried(learner.history.now(), api, [], learner.model, failed=[exchange]))


async def discover(learner: Learner, api: Api) -> None:
    """One small request shows whether the API is there. A server need not have it, so a refusal is no symptom."""
    target, history, spec = learner.target, learner.history, apis.APIS[api]
    target.status.phase = f"baseline: the {spec.title} API"
    through, is_named = on_api(learner, api), api in named_apis(target.profile)
    op = _cut_trial(through, _LIMIT, streamed=False)
    # A gateway may answer 503 for ever where it has no backend, so only an API that the profile names is waited for.
    first = await target.ask(through.addressed(op))
    if first.row.outcome == "shed" and (is_named or first.row.status == 429):
        first = await through.ask(op)
    is_turned_down = first.reply.error and first.row.status not in _NO_SUCH_API and first.row.outcome != "shed"
    if is_turned_down and await dialect.find_a_way_in(through):
        failure, first = first, await through.ask(op)
        if failure.row.status == 500 and failure.op.body == first.op.body:
            history.append(Probed(history.now(), failure))
    if answered(first) or first.reply.choices:
        return await learn_served(learner, api, first)
    error = first.reply.error
    if first.row.status == 500 and error and not is_unsupported(error) and (is_named or spec.generates):
        history.append(Probed(history.now(), first))
    if not (error and is_unsupported(error)):
        await target.confirm_alive()
        # One failure is a fault that comes now and then, and no sign that the API is missing.
        again = await target.ask(through.addressed(op))
        if answered(again):
            return await learn_served(learner, api, again)
    return note_absence(learner, api, first)


async def learn_served(learner: Learner, api: Api, first: Exchange) -> None:
    learner.record(FeatureTried(learner.history.now(), api, [first], learner.model))
    if not learner.target.profile.probes:
        return
    if apis.APIS[api].generates:
        await _learn_generation(learner, api)
    else:
        await vectors.learn_solo_vectors(learner)


def _cut_trial(learner: Learner, limit: int, *, streamed: bool) -> Op:
    return encoded(question(learner.baseline, _LONG_TASK, 0, streamed=streamed), max_tokens=limit)


async def _learn_generation(learner: Learner, api: Api) -> None:
    through, history = on_api(learner, api), learner.history
    if through is not learner:
        await dialect.learn_low_limits(through)
    both = await through.ask_together([_cut_trial(through, _LIMIT, streamed=way) for way in (True, False)])
    served = list(filter(is_served, both))
    through.learn_feature(CUTS, await _learn_cuts(through, served))
    if through is not learner:
        _learn_usage_and_reasoning(through, served)
        _learn_prompt_counts(learner, api, *both)
    for exchange in both:
        history.append(Probed(history.now(), exchange))
    if len(served) < len(both):
        await learner.target.confirm_alive()
    elif through is not learner and not any(map(history.view.objects_to, both)):
        through.add_canary(probes.counting(through.baseline))


def _learn_usage_and_reasoning(learner: Learner, served: list[Exchange]) -> None:
    if served and not any(exchange.row.estimated for exchange in served):
        learner.learn_feature("usage", ENFORCED)
    else:
        learner.learn_feature("usage", Feature("accepted", "no token counts came"))
    if any(exchange.reply.first.reasoning for exchange in served):
        learner.learn_feature("reasoning", ENFORCED)


def _learn_prompt_counts(learner: Learner, api: Api, streamed: Exchange, whole: Exchange) -> None:
    counts = dict(learner.baseline.prompt_tokens)
    for way, exchange in ((per_api.STREAMED, streamed), (per_api.WHOLE, whole)):
        if exchange.row.prompt_tokens:
            counts[per_api.qualified(way, api)] = exchange.row.prompt_tokens
    learner.learn(prompt_tokens=counts)


async def _learn_cuts(learner: Learner, served: list[Exchange]) -> Feature:
    """A model may end by itself just at the limit. It would then end there under a higher limit too."""
    for exchange in filter(is_at_limit, served):
        streamed = apis.promises_of(exchange.op).streamed
        higher_limit = max(_LIMIT, learner.baseline.dialect.least_limit) + _MORE_TOKENS
        if is_at_limit(await learner.ask(_cut_trial(learner, higher_limit, streamed=streamed))):
            return Feature("absent", "a reply that its limit cut is reported as finished")
    if any(exchange.reply.first.finish == "length" for exchange in served):
        return ENFORCED
    return Feature("accepted", "no reply reached its limit")
