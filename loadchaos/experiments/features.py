"""Which features does the server take, and which does it really enforce?"""

import re
from contextlib import suppress

import trio

from loadchaos.apis import constraints
from loadchaos.data.baseline import Feature
from loadchaos.data.events import Probed
from loadchaos.data.exchange import Exchange, clip
from loadchaos.data.op import Op
from loadchaos.experiments import liveness, recovery
from loadchaos.plan import known
from loadchaos.plan.features import FEATURES, forced_text, is_unsupported, trial
from loadchaos.pool.pool import WorkerPool
from loadchaos.store.history import History
from loadchaos.target.target import Target

_QUICK_S = 0.25
"""A server that answers a trial this quickly gets twice the trials, since they cost so little."""
_DOUBTFUL_TRIES = 10
"""Where the model sometimes does it unaided, a feature must work this many times in a row."""
_SHED_FOR_S = 70
_NO_EFFECT = Feature("accepted", "the server takes it, to no effect")


class _RefusedError(Exception):
    """Its message is the server's own."""


async def ask_patiently(target: Target, op: Op) -> Exchange:
    """A baseline request waits out a rate limit."""
    deadline = trio.current_time() + (target.profile.patience.drain or _SHED_FOR_S)
    while (exchange := await target.ask(op)).row.outcome == "shed" and trio.current_time() < deadline:
        await trio.sleep(min(10, exchange.retry_after or 0.3))
    return exchange


async def learn_features(target: Target, history: History, pool: WorkerPool, wanted: set[str]) -> None:
    names = [name for name, feature in FEATURES.items() if feature.tries and name in wanted]
    for number, name in enumerate(names, 1):
        target.status.phase = f"baseline: {name} ({number} of {len(names)})"
        try:
            target.learn_feature(name, await _learn(target, history, name))
        except _RefusedError as refusal:
            target.learn_feature(name, Feature("refused", str(refusal)))
        except liveness.ServerDownError:
            target.learn_feature(name, Feature("refused", "it brought the server down"))
            await recovery.clear_outage(target, history, pool)
            if not (target.process.can_restart and await recovery.recover(target, history)):
                raise


async def _learn(target: Target, history: History, name: str) -> Feature:
    baseline = target.baseline
    if name == "logit_bias":
        return await _learn_forcing(target, history)
    if name == "strict" and not (baseline.enforces("tool_named") or baseline.enforces("tool_required")):
        return Feature("accepted", "no call could be forced, to try it on")
    if name == "stop_token_ids" and not baseline.enforces("logit_bias"):
        await _send(target, history, trial(name, 0, baseline)[0])
        return Feature("accepted", "no token could be forced, to try it on")
    if name in constraints.KINDS and not baseline.constraint_style:
        for style in constraints.STYLES:
            target.learn(constraint_style=style)
            with suppress(_RefusedError):
                if (found := await _try(target, history, name)).support == "enforced":
                    return found
        target.learn(constraint_style="")
        return Feature("absent", "no known field for it has any effect")
    return await _try(target, history, name)


async def _send(target: Target, history: History, op: Op) -> Exchange:
    """One trial. A refusal settles the feature, while a failure is a symptom and may be the server's death."""
    exchange = await ask_patiently(target, op)
    if (error := exchange.reply.error) and is_unsupported(error):
        raise _RefusedError(clip(error.message, 300))
    if exchange.row.outcome != "completed":
        history.append(Probed(history.now(), exchange))
        await liveness.confirm_alive(target, history)
    return exchange


async def _try(target: Target, history: History, name: str) -> Feature:
    baseline, feature, sent = target.baseline, FEATURES[name], list[Exchange]()

    async def attempt(count: int) -> list[bool]:
        while len(sent) < count:
            sent.append(await _send(target, history, trial(name, len(sent), baseline)[0]))
        shown = (feature.works(each) for each in sent if each.row.outcome == "completed")
        return [worked for worked in shown if worked is not None]

    async def works_unaided(count: int) -> bool:
        for number in range(count):
            if (control := trial(name, number, baseline)[1]) and feature.works(await target.ask(control)):
                return True
        return False

    began = history.now()
    worked = await attempt(feature.tries)
    quick = (history.now() - began) / len(sent) < _QUICK_S
    if not any(worked) and feature.tries > 1 and quick:
        worked = await attempt(2 * feature.tries)
    if not any(each.row.outcome == "completed" for each in sent):
        return Feature("refused", "every trial failed")
    enforced = any(worked)
    if enforced and await works_unaided((2 if quick else 1) * (1 if all(worked) else 4)):
        # The model does it by itself, so only never failing shows that the server has a hand in it.
        enforced = all(worked) and all(await attempt(_DOUBTFUL_TRIES if quick else _DOUBTFUL_TRIES // 2))
    if name == "strict":
        enforced = enforced and all(worked)  # The model sees the schema, and may keep to it by choice.
    if not enforced:
        return Feature("accepted", "the model made no call") if name == "tools" else _NO_EFFECT
    target.learn_feature(name, Feature("enforced"))
    _learn_from_trials(target, history, name, [each for each in sent if each.row.outcome == "completed"])
    return Feature("enforced")


def _learn_from_trials(target: Target, history: History, name: str, completed: list[Exchange]) -> None:
    """Now that the feature is known to be enforced, a trial in which it failed is a symptom."""
    baseline = target.baseline
    for exchange in completed:
        history.append(Probed(history.now(), exchange))
    if name in ("tools", "json_schema") and (tokens := completed[0].row.prompt_tokens):
        target.learn(prompt_tokens=baseline.prompt_tokens | {"tool history" if name == "tools" else name: tokens})
    if name == "json_schema" and not any(map(history.state.symptoms_of, completed)):
        target.canaries.append((trial(name, 0, baseline)[0], ""))
    if name in ("tool_required", "tool_named") and not baseline.reasoning_tokens:
        lengths = [each.row.tokens for each in completed if len(each.reply.first.calls) == 1 and not each.row.estimated]
        target.learn(call_tokens=min(filter(None, [*lengths, baseline.call_tokens]), default=0))


async def _learn_forcing(target: Target, history: History) -> Feature:
    texts: dict[int, str] = {}
    for token in known.FORCED_TOKENS:
        texts[token] = forced_text(await _send(target, history, known.forcing(target.baseline, token)))
        words = [token for token, text in texts.items() if re.fullmatch(r" ?\w{3,}", text, re.ASCII)]
        # A second token must give another text, since a server may repeat one word whatever it is asked.
        if words and len(set(texts.values())) > 1:
            target.learn(forced_token=words[0], forced_text=texts[words[0]])
            target.canaries.append((known.forcing(target.baseline, words[0]), texts[words[0]].strip()))
            return Feature("enforced")
    return _NO_EFFECT
