"""Trying the server's features.

Nothing here decides whether a feature is enforced. `judge.feature_verdicts` says which trials it needs, they are sent,
and what was seen enters the history, from which the judge takes its verdict. The trials also show a few things that
later requests are written with, such as a token that can be forced, and those are learned here.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from math import inf

from loadchaos import apis
from loadchaos.apis import constraints
from loadchaos.baseline.learner import Learner
from loadchaos.baseline.trials import OutOfTimeError, Trials
from loadchaos.data.baseline import Baseline
from loadchaos.data.errors import ServerDownError
from loadchaos.data.events import Probed
from loadchaos.data.exchange import Exchange
from loadchaos.drive.pool.pool import WorkerPool
from loadchaos.judge.feature_verdicts import ENFORCED, Needed, Verdict, call_id_form, forced_word, ran_to_limit
from loadchaos.judge.tolerances import MARKUP_TOKENS
from loadchaos.target import recovery
from loadchaos.traffic import known
from loadchaos.traffic.features import FEATURES, forced_text, has_style, token_probe
from loadchaos.traffic.fit import essential_features, features_to_try
from loadchaos.traffic.per_api import unqualified

_WORD_REPEATS = 4
"""So many forced tokens show a word's text, with the blank that the first may lack."""


async def learn_features(
    learners: list[Learner], pool: WorkerPool, deadline: float, *, may_put_off: bool = False
) -> list[str]:
    """Returns the features that were put off, because they did not fit the time."""
    target = learners[0].target
    essential = essential_features(target.profile)
    learners_of: dict[str, list[Learner]] = {}
    for learner in learners:
        if apis.APIS[learner.baseline.api].generates:
            for key in dict.fromkeys(features_to_try(target.profile, learner.baseline)):
                learners_of.setdefault(key, []).append(learner)

    put_off: list[str] = []
    for number, key in enumerate(learners_of, 1):
        target.status.phase = f"baseline: {key} ({number} of {len(learners_of)})"
        name, api = unqualified(key)
        # A hunt does not wait for the further APIs, since it has the first to start on.
        if set(put_off).intersection(FEATURES[name].tried_on) or (api and may_put_off):
            put_off.append(key)
            continue
        until = inf if name in essential else deadline
        try:
            for learner in learners_of[key]:
                await learn_alone(Trials(learner, key, until, may_be_put_off=may_put_off), pool)
        except OutOfTimeError:
            put_off.append(key)
    return put_off


async def learn_alone(trials: Trials, pool: WorkerPool) -> None:
    """With no other load, a crash is the feature's doing."""
    try:
        await send_trials(trials)
    except ServerDownError:
        trials.seen.brought_server_down = True
        conclude(trials)
        if not await bring_back(trials.learner, pool):
            raise
    else:
        conclude(trials)


async def bring_back(learner: Learner, pool: WorkerPool) -> bool:
    """After a probe has brought the server down: whether it serves again."""
    await recovery.clear_outage(learner.target, learner.history, pool)
    return learner.target.process.can_restart and await recovery.recover(learner.target, learner.history)


async def send_trials(trials: Trials) -> Verdict | None:
    """Send what the verdict needs. None if there is no time to tell whether the feature is enforced."""
    try:
        return await _send_until_verdict(trials)
    except OutOfTimeError:
        if trials.may_be_put_off:
            raise
    if not (trials.seen.exchanges or FEATURES[trials.name].needs_effect):
        # The load will use the feature unjudged, and one token shows whether the server takes it at all.
        trials.deadline = inf
        await trials.send(Needed([token_probe(trials.name, trials.learner.baseline)]))
    return None


async def _send_until_verdict(trials: Trials) -> Verdict:
    while True:
        step = trials.weigh()
        if isinstance(step, Verdict):
            if trials.name == "logit_bias" and step.feature == ENFORCED:
                await _force_more_tokens(trials)
            return step
        assert step.trials or step.controls, f"the feature {trials.name} has no trial"
        try:
            await trials.send(step)
        except OutOfTimeError:
            if trials.may_be_put_off or step.if_out_of_time is None:
                raise
            await trials.send(step.if_out_of_time)


async def _force_more_tokens(trials: Trials) -> None:
    """The verdict does not wait for these, and one word will do if there is no time for more."""
    baseline = trials.learner.baseline
    ops = [known.forcing(baseline, token) for token in known.MORE_FORCED_TOKENS]
    if not baseline.forced_text:
        with suppress(OutOfTimeError):
            await trials.send(Needed(controls=[apis.with_limit(op, _WORD_REPEATS) for op in ops]))


def conclude(trials: Trials) -> None:
    """Enter the trials in the history, with whatever else they show of the server."""
    learner, name, controls = trials.learner, trials.name, trials.seen.controls
    found = trials.weigh()
    trials.record()
    if name == "ignore_eos" and len(controls) > 1 and all(map(ran_to_limit, controls)):
        learner.learn("runs-to-limit")  # A cancel probe's reply is then long without ignore_eos.
    if name == "tools":
        _learn_id_form(learner, controls)
    if isinstance(found, Needed) or found.feature != ENFORCED:
        return
    if name == "logit_bias":
        _learn_forced_tokens(learner, trials.seen.exchanges, controls)
    if found.bound:
        _learn_from_bound_trials(learner, name, found.bound)


def _learn_from_bound_trials(learner: Learner, name: str, trials: Sequence[Exchange]) -> None:
    """Now that the feature is known to be enforced, a trial in which it failed is a symptom."""
    if name in constraints.KINDS and not learner.baseline.constraint_style:
        _learn_constraint_style(learner, name, trials[0])
    baseline = learner.baseline
    for trial in trials:
        learner.record(Probed(learner.history.now(), trial))
    counted_as = {"tools": "tool history", "json_schema": "json_schema"}.get(name)
    if counted_as and trials[0].row.prompt_tokens:
        learner.learn(prompt_tokens=baseline.prompt_tokens | {counted_as: trials[0].row.prompt_tokens})
    if name == "json_schema":
        judgements = [learner.history.view.judge_reply(trial, baseline) for trial in trials]
        if not any(judgement.symptoms for judgement in judgements):
            learner.add_canary(trials[0].op)
    _learn_id_form(learner, trials)
    if name in ("tool_required", "tool_named"):
        single_calls = [trial for trial in trials if len(trial.reply.first.calls) == 1 and not trial.row.estimated]
        lengths = [_without_arguments(trial, baseline) for trial in single_calls]
        learner.learn(call_tokens=min(filter(None, [*lengths, baseline.call_tokens]), default=0))


def _learn_constraint_style(learner: Learner, name: str, trial: Exchange) -> None:
    for style in constraints.STYLES:
        if has_style(name, style, trial.op):
            learner.learn(constraint_style=style)
            return


def _learn_id_form(learner: Learner, exchanges: Sequence[Exchange]) -> None:
    form = call_id_form(exchanges)
    if form and not learner.baseline.call_id_form:
        learner.learn(call_id_form=form)


def _learn_forced_tokens(learner: Learner, trials: list[Exchange], further: list[Exchange]) -> None:
    trial = forced_word(trials)
    assert trial is not None
    (biased,) = apis.promises_of(trial.op).logit_bias
    token, text = int(biased), forced_text(trial)
    more: dict[int, str] = {}
    for other in [*trials, *further]:
        word, taken = forced_text(other).strip(), [text, *more.values()]
        # A word that is part of another could not be told from it.
        if forced_word([other]) and not any(word in known_text or known_text.strip() in word for known_text in taken):
            (biased,) = apis.promises_of(other.op).logit_bias
            more[int(biased)] = forced_text(other)
    learner.learn(forced_token=token, forced_text=text, more_forced=more)
    if not learner.history.view.objects_to(trials[-1]):
        learner.add_canary(known.forcing(learner.baseline, token), text.strip())


def _without_arguments(exchange: Exchange, baseline: Baseline) -> int:
    """The tokens of a bare call; 0 if the server does not say how many of the reply's were reasoning."""
    usage, choice = exchange.reply.usage, exchange.reply.first
    thought = (usage.reasoning_tokens or 0) if usage else 0
    tokens = exchange.row.tokens - thought
    if baseline.reasoning_tokens and not thought:
        if choice.reasoning or "thinks-unseen" in baseline.habits:
            return 0
        tokens += MARKUP_TOKENS  # It did not think this time. When it does, the tags come on top.
    if tokens <= 0:
        return 0
    # A model may give arguments to a tool that has none. Each word or run of signs in them is at least a token.
    pieces = re.findall(r"\w+|[^\w\s]+", choice.calls[0].arguments)
    return max(1, tokens - max(0, len(pieces) - 1))
