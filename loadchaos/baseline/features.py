"""Which features does the server take, and which does it really enforce?"""

import re
from collections.abc import Callable
from contextlib import suppress
from math import inf

from loadchaos import apis
from loadchaos.apis import constraints
from loadchaos.apis.request import Request, user
from loadchaos.baseline.learner import Learner
from loadchaos.baseline.trials import OutOfTimeError, RefusedError, Shape, Trials
from loadchaos.checks.reply.verdict import judge
from loadchaos.data.baseline import Baseline, Feature
from loadchaos.data.errors import ServerDownError
from loadchaos.data.events import FeatureTried, Probed
from loadchaos.data.exchange import Exchange
from loadchaos.data.op import Op
from loadchaos.drive.pool.pool import WorkerPool
from loadchaos.judge.tolerances import MARKUP_TOKENS
from loadchaos.target import recovery
from loadchaos.traffic import known, past_turns
from loadchaos.traffic.features import FEATURES, Attempt, first_call_trial, forced_text, idle_stop_token_trial, trial
from loadchaos.traffic.fit import essential_features, features_to_try
from loadchaos.traffic.per_api import unqualified

_QUICK_S, _USUAL_TOKENS = 0.5, 16
"""A server that answers a usual trial this quickly gets more trials, since they cost so little."""
_DOUBTFUL_TRIES = 10
"""Where the model sometimes does it unaided, a feature must work this many times in a row."""
_DEFIANT_TRIES, _DEFIANT_REPEATS = 4, 2
"""How many requests ask the model to break a format, and how often a breach must then come again."""
_UNFORCED_TRIES = 3
"""A token may have no text of its own, so this many must fail to fill a reply."""
_PAST_THE_END_TOKENS, _PAST_THE_END_SHARE = 16, 0.25
"""How far a reply must outlast its control. Greedy replies drift, so a long one gets a wider margin."""
_ENFORCED, NO_EFFECT = Feature("enforced"), Feature("accepted", "the server takes it, to no effect")
_ENDED_TOO_SOON = Feature("accepted", "each reply reached its limit before it could show an effect")


async def learn_features(
    learners: list[Learner], pool: WorkerPool, deadline: float, *, may_put_off: bool = False
) -> list[str]:
    """Returns the features that were put off, because they did not fit the time."""
    target, put_off = learners[0].target, list[str]()
    essential = essential_features(target.profile)
    learners = [each for each in learners if apis.APIS[each.baseline.api].generates]
    wanted = [(each, features_to_try(target.profile, each.baseline)) for each in learners]
    keys = list(dict.fromkeys(key for _, its_own in wanted for key in its_own))
    for number, key in enumerate(keys, 1):
        target.status.phase = f"baseline: {key} ({number} of {len(keys)})"
        name, api = unqualified(key)
        # A hunt does not wait for the further APIs, since it has the first to start on.
        if set(put_off).intersection(FEATURES[name].tried_on) or (api and may_put_off):
            put_off.append(key)
            continue
        try:
            for learner in (each for each, its_own in wanted if key in its_own):
                until = inf if name in essential else deadline
                await learn_alone(Trials(learner, key, until, may_be_put_off=may_put_off), pool)
        except OutOfTimeError:
            put_off.append(key)
    return put_off


async def learn_alone(trials: Trials, pool: WorkerPool) -> None:
    """With no other load, a crash is the feature's doing."""
    try:
        conclude(trials, await learn_one(trials))
    except ServerDownError:
        conclude(trials, Feature("refused", "it brought the server down"))
        if not await bring_back(trials.learner, pool):
            raise


async def bring_back(learner: Learner, pool: WorkerPool) -> bool:
    """After a probe has brought the server down: whether it serves again."""
    await recovery.clear_outage(learner.target, learner.history, pool)
    return learner.target.process.can_restart and await recovery.recover(learner.target, learner.history)


def conclude(trials: Trials, found: Feature | None) -> None:
    learner = trials.learner
    if found:
        learner.learn_feature(trials.name, found)
    learner.record(FeatureTried(learner.history.now(), trials.key, trials.served, learner.model, trials.refused))


async def learn_one(trials: Trials) -> Feature | None:
    """None if there is no time to tell whether the feature is enforced."""
    try:
        return await _learn_in_time(trials)
    except RefusedError as refusal:
        return Feature("refused", str(refusal))


async def _learn_in_time(trials: Trials) -> Feature | None:
    with trials.making_do():
        return await _learn(trials)
    if not (trials.served or FEATURES[trials.name].needs_effect):
        # The load will use the feature unjudged, and one token shows whether the server takes it at all.
        trials.deadline = inf
        await trials.send_one(apis.with_limit(trial(trials.name, 0, trials.learner.baseline)[0], 1))
    return None


async def _learn(trials: Trials) -> Feature:
    name, baseline = trials.name, trials.learner.baseline
    if name in (api := apis.APIS[baseline.api]).lacks:
        return Feature("absent", f"the {api.title} API has no field for it")
    if name == "penalties" and baseline.refuses(name):
        return baseline.features[name]  # Its trial would be sent without the fields that the server refuses.
    if name == "chains":
        return await _learn_chains(trials)
    if name == "logit_bias":
        return await _learn_forcing(trials)
    if name == "ignore_eos":
        return await _learn_ignore_eos(trials)
    if name == "strict" and not (baseline.enforces("tool_named") or baseline.enforces("tool_required")):
        return Feature("accepted", "no call could be forced, to try it on")
    if name == "stop_token_ids":
        return await _learn_stop_tokens(trials)
    if name == "tools":
        return await _learn_tools(trials)
    if name in constraints.KINDS and not baseline.constraint_style:
        return await _learn_constraint_style(trials)
    if differs := FEATURES[name].differs:
        return await _compare(trials, differs)
    return await _try(trials)


async def _try(trials: Trials) -> Feature:
    name, learner = trials.name, trials.learner
    baseline, feature = learner.baseline, FEATURES[name]
    quick = baseline.ttft_s + baseline.gap_s * (_USUAL_TOKENS + baseline.reasoning_tokens / 2) < _QUICK_S
    ops, controls = zip(*(trial(name, number, baseline) for number in range(_DOUBTFUL_TRIES)), strict=True)
    count, control_ops = feature.tries if quick else min(2, feature.tries), [each for each in controls if each]
    served, controlled = await trials.send(ops[:count], control_ops[:1])
    shown = [feature.works(each) for each in served]
    # A model that could not show a feature on the server's first API is not given more chances on the others.
    main = learner.target.baseline.of(learner.model)
    is_hopeless = baseline.api != main.api and name in main.features and main.features[name].support == "accepted"
    if not any(shown) and feature.tries > 1 and not (is_hopeless and False not in shown):
        # These go alone, since a fault that needs neighbours must not pass for a missing feature.
        shape = Shape(roomier=False not in shown)
        for op in ops[count : 2 * count if quick else count + 1]:
            if (exchange := await trials.send_one(shape.of(op, baseline))) is not None:
                served.append(exchange)
                shown.append(feature.works(exchange))
            if any(shown):
                break
    if not any(shown):
        if name == "tools":
            return Feature("accepted", "the model made no call")
        return NO_EFFECT if False in shown else _ENDED_TOO_SOON
    is_lone = bool(control_ops) and shown.count(True) == 1 and False in shown
    if is_lone and not await _works_again(trials, served[shown.index(True)].op):
        return NO_EFFECT
    if not any(map(feature.works, controlled)):
        more = (2 if quick else 1) * (4 if False in shown else 1)
        controlled += (await trials.send([], control_ops[1:more]))[1]
    # The model sees a strict tool's schema, and may keep to it by choice even where its control did not.
    if name == "strict" or any(map(feature.works, controlled)):
        tries = count if not any(map(feature.works, controlled)) else _DOUBTFUL_TRIES // (1 if quick else 2)
        if not (served := await _never_failing(trials, served, list(ops[len(served) : tries]))):
            return NO_EFFECT
    if feature.defiance and await _can_be_defied(trials, _DEFIANT_TRIES if quick else 2):
        return Feature("accepted", "the model keeps to it only until it is asked not to")
    learner.learn_feature(name, _ENFORCED)
    _learn_from_trials(learner, name, served)
    return _ENFORCED


async def _can_be_defied(trials: Trials, count: int) -> bool:
    """A server may only show the model what is wanted. A breach must come again alone, or it may be a fault."""
    feature = FEATURES[trials.name]
    assert feature.defiance is not None
    served, _ = await trials.send([feature.defiance(Attempt(trials.learner.baseline, at)) for at in range(count)])
    for exchange in filter(feature.is_defied, served):
        repeats = [await trials.send_one(exchange.op) for _ in range(_DEFIANT_REPEATS)]
        if all(again and feature.is_defied(again) for again in repeats):
            return True
    return False


async def _learn_stop_tokens(trials: Trials) -> Feature:
    """The field is first sent alone, so that neither a refused bias nor a failing stop is taken for its refusal."""
    baseline = trials.learner.baseline
    await trials.send_one(idle_stop_token_trial(baseline))
    if not baseline.enforces("logit_bias"):
        return Feature("accepted", "no token could be forced, to try it on")
    trials.served = []  # That reply shows nothing of the effect.
    return await _try(trials)


async def _learn_tools(trials: Trials) -> Feature:
    """The model may copy the form of the id in the trial's history, and the server's parser may then lose the call."""
    learner = trials.learner
    found = await _try(trials)
    knows_ids = learner.baseline.call_id_form or learner.baseline.enforces("tool_required")
    if found == _ENFORCED or knows_ids:
        return found
    if first_call := await trials.control(first_call_trial(learner.baseline)):
        _learn_id_form(learner, [first_call])
    return await _try(trials) if learner.baseline.call_id_form else found


def _learn_id_form(learner: Learner, served: list[Exchange]) -> None:
    forms = [past_turns.id_form(call) for exchange in served for call in exchange.reply.first.calls]
    if forms and all(forms) and not learner.baseline.call_id_form:
        learner.learn(call_id_form=forms[0])


async def _works_again(trials: Trials, op: Op) -> bool:
    """One success among failures may be the model's luck. It gets two repeats, since a fault may spoil one."""
    for _ in range(2):
        if (again := await trials.send_one(op)) is not None and FEATURES[trials.name].works(again):
            return True
    return False


async def _never_failing(trials: Trials, served: list[Exchange], more: list[Op]) -> list[Exchange]:
    """The trials, if none fails alone. Where a model often complies unaided, only that shows enforcement."""
    works, at_once, kept = FEATURES[trials.name].works, trials.learner.at_once, []
    while served or more:
        for exchange in served:
            again = await trials.send_one(exchange.op) if works(exchange) is False else exchange
            if again is None or works(again) is False:
                return []
            kept.append(again)
        served, more = (await trials.send(more[:at_once]))[0], more[at_once:]
    return kept


def _learn_from_trials(learner: Learner, name: str, served: list[Exchange]) -> None:
    """Now that the feature is known to be enforced, a trial in which it failed is a symptom."""
    baseline, history = learner.baseline, learner.history
    for exchange in served:
        learner.record(Probed(history.now(), exchange))
    if name in ("tools", "json_schema") and (tokens := served[0].row.prompt_tokens):
        learner.learn(prompt_tokens=baseline.prompt_tokens | {"tool history" if name == "tools" else name: tokens})
    if name == "json_schema" and not any(judge(each, baseline).symptoms for each in served):
        learner.add_canary(served[0].op)
    _learn_id_form(learner, served)
    if name in ("tool_required", "tool_named"):
        calls = [each for each in served if len(each.reply.first.calls) == 1 and not each.row.estimated]
        lengths = [_without_arguments(each, baseline) for each in calls]
        learner.learn(call_tokens=min(filter(None, [*lengths, baseline.call_tokens]), default=0))


def _without_arguments(exchange: Exchange, baseline: Baseline) -> int:
    """The tokens of a bare call; 0 if the server does not say how many of the reply's were reasoning."""
    usage, choice = exchange.reply.usage, exchange.reply.first
    thought = (usage.reasoning_tokens or 0) if usage else 0
    tokens = exchange.row.tokens - thought
    if baseline.reasoning_tokens and not thought:
        if choice.reasoning or "thinks-unseen" in baseline.habits:
            return 0
        tokens += MARKUP_TOKENS  # It did not think this time. When it does, the tags come on top.
    # A model may give arguments to a tool that has none. Each word or run of signs in them is at least a token.
    pieces = re.findall(r"\w+|[^\w\s]+", choice.calls[0].arguments)
    return max(1, tokens - max(0, len(pieces) - 1)) if tokens > 0 else 0


async def _learn_constraint_style(trials: Trials) -> Feature:
    learner, tried = trials.learner, list[Op]()
    try:
        for style in constraints.STYLES:
            learner.learn(constraint_style=style)
            if (op := trial(trials.name, 0, learner.baseline)[0]) not in tried:
                tried.append(op)
                trials.served = []  # That one style is served says nothing of the next.
                with suppress(RefusedError):
                    if await _try(trials) == _ENFORCED:
                        return _ENFORCED
    finally:
        if not learner.baseline.enforces(trials.name):
            learner.learn(constraint_style="")
    return Feature("absent", "no known field for it has any effect")


async def _compare(trials: Trials, differs: Callable[[Exchange, Exchange], bool]) -> Feature:
    """For a feature that shows only against its control. Each goes alone, since a batch changes a greedy reply."""
    op, control_op = trial(trials.name, 0, trials.learner.baseline)
    assert control_op is not None
    tried = await trials.send_one(op)
    control = await trials.control(control_op)
    if not (tried and control and differs(tried, control)):
        return NO_EFFECT
    again = await trials.control(control_op)
    if again and not differs(again, control):
        return _ENFORCED
    return Feature("accepted", "its effect cannot be told, since replies differ without it too")


async def _learn_ignore_eos(trials: Trials) -> Feature:
    """The control finds where the model ends by itself, after any reasoning. The trial must go well past that."""
    op, control_op = trial(trials.name, 0, trials.learner.baseline)
    assert control_op is not None
    control = None if "runs-to-limit" in trials.learner.baseline.habits else await trials.control(control_op)
    if control and control.reply.first.finish == "length":
        with trials.making_do():
            control = await trials.control(Shape(roomier=True).of(control_op, trials.learner.baseline))
            if control and control.reply.first.finish == "length":
                trials.learner.learn("runs-to-limit")  # A cancel probe's reply is then long without ignore_eos.
    if not control or control.reply.first.finish == "length":
        await trials.send_one(op)
        return Feature("accepted", "its effect cannot be told, since replies run to their limit without it too")
    choice = control.reply.first
    # Without usage, a token is taken to hold at least one character.
    natural = len(choice.reasoning + choice.content) if control.row.estimated else control.row.tokens
    limit = natural + _PAST_THE_END_TOKENS + int(_PAST_THE_END_SHARE * natural)
    tried = await trials.send_one(apis.with_limit(op, limit))
    if not (tried and FEATURES[trials.name].works(tried)):
        return NO_EFFECT
    trials.learner.learn_feature(trials.name, _ENFORCED)
    _learn_from_trials(trials.learner, trials.name, [tried])
    return _ENFORCED


async def _learn_chains(trials: Trials) -> Feature:
    """A server may take `previous_response_id` and ignore it. The count of prompt tokens tells."""
    if not trials.learner.baseline.enforces(apis.STATEFUL):
        return Feature("absent", f"it needs the {apis.APIS[apis.STATEFUL].title} API")
    for number in range(FEATURES[trials.name].tries):
        op = trial(trials.name, number, trials.learner.baseline)[0]
        if (first := await trials.send_one(op)) is None or not first.row.prompt_tokens:
            return Feature("accepted", "no token counts came, to tell whether a history was there")
        second = await trials.send_one(
            apis.changed(op, Request(turns=[user("Go on.")], previous=first.reply.id, stored=False))
        )
        if second and second.row.prompt_tokens > first.row.prompt_tokens:
            return _ENFORCED
    return NO_EFFECT


async def _learn_forcing(trials: Trials) -> Feature:
    learner, texts = trials.learner, dict[int, str]()
    for token in known.FORCED_TOKENS:
        exchange = await trials.send_one(known.forcing(learner.baseline, token))
        texts[token] = forced_text(exchange) if exchange else ""
        words = [token for token, text in texts.items() if re.fullmatch(r" ?\w{3,}", text, re.ASCII)]
        # A second token must give another text, since a server may repeat one word whatever it is asked.
        if words and len(set(texts.values())) > 1:
            learner.learn(forced_token=words[0], forced_text=texts[words[0]])
            if not (exchange and learner.history.view.objects_to(exchange)):
                learner.add_canary(known.forcing(learner.baseline, words[0]), texts[words[0]].strip())
            return _ENFORCED
        if len(texts) >= _UNFORCED_TRIES and not any(texts.values()):
            break
    return NO_EFFECT
