"""Under which model name does each adapter take effect?

vLLM applies an adapter that is named as the model. SGLang lists the same names, but serves them with the base model,
and applies an adapter only as `base:adapter`. Neither says so, and so the replies are compared with the base model's.
"""

from loadchaos import apis
from loadchaos.data.exchange import Exchange
from loadchaos.data.op import Op
from loadchaos.judge.deviation import deviation, text_of
from loadchaos.judge.history import History
from loadchaos.target import identity
from loadchaos.target.target import Target
from loadchaos.traffic.known import encoded, question

_TASK = "Tell a story."
"""It is open, so that any change of the weights shows, and short, so that no adapter reads it from the cache."""
_TOKENS, _MOST_REASONING, _ALTERNATIVES = 24, 256, 5
_LEAST_SHIFT, _NOISE_MARGIN = 0.01, 3
"""An adapter moves a logprob by at least this much, and by this many times as much as a repeat does."""
_MOST_S, _PAGE_S = 10.0, 15.0
"""No further adapter is tried after the first of these. The second is the patience for the list of models."""


async def learn_adapters(target: Target, history: History) -> None:
    baseline = target.baseline
    if not (target.profile.probes and apis.APIS[baseline.api].generates) or len(baseline.models) < 2:
        return
    base, adapters = baseline.model, baseline.adapters
    if not adapters:
        # The target's model may itself be an adapter.
        page = await target.prober.get(target.address.url("/v1/models"), _PAGE_S)
        parent = identity.read_models(page.text).get(base, {}).get("parent")
        if not isinstance(parent, str) or parent == base or parent not in baseline.models:
            return
        base, adapters = parent, [base]
    target.status.phase, deadline = "baseline: adapters", history.now() + _MOST_S
    op = encoded(
        question(baseline, _TASK, 0),
        max_tokens=_TOKENS + min(baseline.reasoning_tokens, _MOST_REASONING),
        logprobs=None if baseline.refuses("logprobs") else _ALTERNATIVES,
        streamed=False,
    )
    if not _is_served(await target.ask(apis.with_model(op, base))):
        op = apis.with_extra(op, {"logprobs": None, "top_logprobs": None})
    # A hit of the prefix cache changes the arithmetic, so the controls come after a first send.
    controls = await _twice(target, op, base)
    if not all(map(_is_served, controls)):
        return
    names: dict[str, str] = {}
    for adapter in adapters:
        if history.now() > deadline:
            break
        if name := await _name_that_acts(target, op, (adapter, f"{base}:{adapter}"), controls):
            names[adapter] = name
    target.learn(adapter_names=names)


async def _twice(target: Target, op: Op, model: str) -> list[Exchange]:
    return [await target.ask(apis.with_model(op, model)) for _ in range(2)]


async def _name_that_acts(target: Target, op: Op, names: tuple[str, ...], controls: list[Exchange]) -> str:
    for name in names:
        replies = await _twice(target, op, name)
        if any(reply.row.status >= 500 for reply in replies):
            return ""  # The load still sends the listed name, and so reports the failure.
        if all(_is_served(reply) and differs(controls, reply) for reply in replies):
            return name
    return ""


def _is_served(exchange: Exchange) -> bool:
    return exchange.row.outcome == "completed" and not exchange.reply.error


def differs(controls: list[Exchange], exchange: Exchange) -> bool:
    """Whether a reply is further from each of the controls than they are from each other."""
    between = deviation(controls[0], controls[-1])
    least_shift = max(_LEAST_SHIFT, _NOISE_MARGIN * (between.shift or 0))
    deviations = [deviation(control, exchange) for control in controls]
    if all((found.shift or 0) > least_shift for found in deviations):
        return True
    has_new_text = any(text_of(exchange.reply.first)) and not any(found.same_text for found in deviations)
    return between.same_text and has_new_text
