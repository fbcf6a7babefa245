"""Which features the server takes, and which it really enforces."""

import re

import trio

from loadchaos.apis import constraints
from loadchaos.check.reply import features
from loadchaos.check.reply.verdict import judge
from loadchaos.data.baseline import Feature, FeatureName
from loadchaos.data.exchange import clip
from loadchaos.data.op import Op
from loadchaos.plan import probes
from loadchaos.supervise import recovery, vitals
from loadchaos.supervise.prober import Result
from loadchaos.supervise.session import Session

# In order: a later trial may build on an earlier one. A promise that replies will be held to is tried thrice.
_TRIES: dict[FeatureName, int] = {
    "json_object": 3, "json_schema": 3, "tools": 1, "tool_required": 3, "tool_named": 3, "strict": 2, "stop": 2,
    "ignore_eos": 1, "logit_bias": 1, "stop_token_ids": 2, "n": 1, "logprobs": 1, "penalties": 1, "images": 1,
    "completions": 1, "grammar": 1, "regex": 1, "choice": 1,
}  # fmt: skip
_QUICK_S = 0.25
_DOUBTFUL_TRIES = 10
_SHED_FOR_S = 70


class _Settled(Exception):
    def __init__(self, feature: Feature) -> None:
        self.feature = feature


async def ask_patiently(session: Session, op: Op) -> Result:
    """A baseline request waits out a rate limit."""
    deadline = session.now() + (session.profile.patience.drain or _SHED_FOR_S)
    while True:
        exchange = (result := await session.ask(op)).exchange
        if exchange.row.outcome != "shed" or session.now() > deadline:
            return result
        await trio.sleep(min(10, exchange.retry_after or 0.3))


async def learn_features(session: Session, wanted: set[FeatureName]) -> None:
    baseline, names = session.baseline, [name for name in _TRIES if name in wanted]
    for number, name in enumerate(names, 1):
        session.phase = f"baseline: {name} ({number} of {len(names)})"
        try:
            baseline.features[name] = await _learn(session, name)
        except _Settled as settled:
            baseline.features[name] = settled.feature
        except vitals.Down as down:
            baseline.features[name] = Feature("refused", "it brought the server down")
            if not session.server.can_restart:
                raise
            await recovery.record_outage(session, down.hit)
            if not await recovery.recover(session, down.hit):
                raise


async def _learn(session: Session, name: FeatureName) -> Feature:
    baseline = session.baseline
    if name == "logit_bias":
        return await _learn_forcing(session)
    if name == "strict" and not (baseline.enforces("tool_named") or baseline.enforces("tool_required")):
        return Feature("accepted", "no call could be forced, to try it on")
    if name == "stop_token_ids" and not baseline.enforces("logit_bias"):
        await _send(session, probes.trial(name, 0, baseline)[0])
        return Feature("accepted", "no token could be forced, to try it on")
    if name in constraints.KINDS and not baseline.constraint_style:
        for baseline.constraint_style in constraints.STYLES:
            try:
                if (found := await _try(session, name)).support == "enforced":
                    return found
            except _Settled:
                continue
        baseline.constraint_style = ""
        return Feature("absent", "no known field for it has any effect")
    return await _try(session, name)


async def _send(session: Session, op: Op) -> Result:
    """One trial. A refusal settles the feature; a failure is a symptom, and may be the server's death."""
    result = await ask_patiently(session, op)
    error = result.exchange.reply.error
    if error and features.is_unsupported(error):
        raise _Settled(Feature("refused", clip(error.message, 300)))
    if result.exchange.row.outcome != "completed":
        session.file(result)
        await vitals.confirm_alive(session)
    return result


async def _try(session: Session, name: FeatureName) -> Feature:
    baseline, results = session.baseline, list[Result]()

    async def attempt(count: int) -> list[bool]:
        while len(results) < count:
            results.append(await _send(session, probes.trial(name, len(results), baseline)[0]))
        shown = (features.works(name, each.exchange) for each in results if each.exchange.row.outcome == "completed")
        return [worked for worked in shown if worked is not None]

    async def unaided(count: int) -> bool:
        for number in range(count):
            control = probes.trial(name, number, baseline)[1]
            if control and features.works(name, (await session.ask(control)).exchange):
                return True
        return False

    began = session.now()
    worked = await attempt(_TRIES[name])
    quick = (session.now() - began) / len(results) < _QUICK_S
    if not any(worked) and _TRIES[name] > 1 and quick:
        worked = await attempt(2 * _TRIES[name])
    if not any(result.exchange.row.outcome == "completed" for result in results):
        return Feature("refused", "every trial failed")
    enforced = any(worked)
    if enforced and await unaided((2 if quick else 1) * (1 if all(worked) else 4)):
        # The model does it by itself, so only never failing shows that the server has a hand in it.
        enforced = all(worked) and all(await attempt(_DOUBTFUL_TRIES if quick else _DOUBTFUL_TRIES // 2))
    if name == "strict":
        enforced = enforced and all(worked)  # The model sees the schema, and may keep to it by choice.
    if not enforced:
        return Feature("accepted", "the model made no call" if name == "tools" else "the server takes it, to no effect")
    baseline.features[name] = Feature("enforced")
    _keep_evidence(session, name, results)
    return baseline.features[name]


def _keep_evidence(session: Session, name: FeatureName, results: list[Result]) -> None:
    """Now that the feature is known to be enforced, a trial in which it failed is a symptom."""
    baseline, completed = session.baseline, [each for each in results if each.exchange.row.outcome == "completed"]
    for result in completed:
        result.symptom = next(iter(judge(result.exchange, baseline).symptoms), None)
        session.file(result)
    first = completed[0].exchange
    if name in ("tools", "json_schema") and first.row.prompt_tokens:
        baseline.prompt_tokens["tool history" if name == "tools" else name] = first.row.prompt_tokens
    if name == "json_schema" and not any(result.symptom for result in completed):
        session.canaries.append((probes.trial(name, 0, baseline)[0], ""))
    if name in ("tool_required", "tool_named") and not baseline.reasoning_tokens:
        rows = [each.exchange.row for each in completed if len(each.exchange.reply.first.calls) == 1]
        lengths = [row.tokens for row in rows if not row.estimated]
        baseline.call_tokens = min([*lengths, *filter(None, [baseline.call_tokens])], default=0)


async def _learn_forcing(session: Session) -> Feature:
    baseline = session.baseline
    texts: dict[int, str] = {}
    for token in probes.FORCED_TOKENS:
        texts[token] = features.forced_text((await _send(session, probes.forcing(baseline, token))).exchange)
        words = [token for token, text in texts.items() if re.fullmatch(r" ?\w{3,}", text, re.ASCII)]
        # A second token must give another text: a server may repeat one word whatever it is asked.
        if words and len(set(texts.values())) > 1:
            baseline.forced_token, baseline.forced_text = words[0], texts[words[0]]
            session.canaries.append((probes.forcing(baseline, words[0]), baseline.forced_text.strip()))
            return Feature("enforced")
    return Feature("accepted", "the server takes it, to no effect")
