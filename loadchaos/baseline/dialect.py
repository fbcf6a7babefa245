"""Which of loadchaos's own settings does a model refuse?

Servers refuse a temperature, a low token limit or `stream_options` in any words and with any status, so neither is
read. A setting is refused if a request with it always fails, while the same request without it is served. What is
found here goes into the baseline, and `traffic.known.adapted` applies it to every later request.
"""

from typing import Any

import trio
from msgspec.structs import replace

from loadchaos import apis
from loadchaos.apis.request import Request, user
from loadchaos.baseline.learner import TOO_MANY_REQUESTS, Learner
from loadchaos.data.baseline import Feature
from loadchaos.data.events import Probed, Serving
from loadchaos.data.exchange import Exchange, answered, describe_failure
from loadchaos.data.op import Expect, Op
from loadchaos.traffic.known import COUNTING_TASK, encoded
from loadchaos.traffic.probes import COUNTING_TOKENS, PING_TOKENS
from loadchaos.traffic.sizes import context_of

_ROOMY_LIMITS = (256, 2048, 32_768)
"""Tried in turn where the first request is not served. A limit must exceed any thinking budget that the user sets."""
_FAILURES_IN_A_ROW = 5
"""A 5xx may be chance, so it must come this often, and once more after the control. One in two does so once in 64."""
_PAUSE_S, _LONGEST_PAUSE_S = 0.02, 10.0
_SAMPLING = {"seed": ("seed",), "penalties": ("presence_penalty", "frequency_penalty")}
"""The sampling fields that loadchaos sets, temperature aside, under the names of their ingredients."""
_SAMPLE_VALUES = {"seed": 7, "presence_penalty": 0.5, "frequency_penalty": 0.5}


def _plain(limit: int, *, streamed: bool = True, **changes: object) -> Op:
    """A request with no setting that it could do without."""
    request = Request(turns=[user(COUNTING_TASK)], max_tokens=limit, streamed=streamed, wants_usage=False)
    return encoded(request, apis.DEFAULT, **changes)


async def find_a_way_in(learner: Learner) -> bool:
    """For a model that fails the usual first request: whether a plainer one is served. Learns what was in the way."""
    baseline = learner.baseline
    if not apis.APIS[baseline.api].generates:
        return False
    limits = [min(limit, context_of(baseline) // 2) for limit in (COUNTING_TOKENS, *_ROOMY_LIMITS)]
    for limit in dict.fromkeys(limits):
        for field in ("", *apis.other_limit_fields(baseline.api)):
            exchange = await _ask(learner, apis.with_limit_field(_plain(limit), field))
            if answered(exchange):
                if not learner.history.view.is_serving:
                    learner.history.append(Serving(learner.history.now()))  # Only later failures are judged.
                await _learn_obstacles(learner, limit, field)
                return True
            if not exchange.reply.error:
                return False
    return False


async def _learn_obstacles(learner: Learner, limit: int, field: str) -> None:
    plain = _plain(limit)
    if field and await refusal(learner, plain, apis.with_limit_field(plain, field)):
        learner.learn(limit_field=field)
    takes_stream_options = apis.APIS[learner.baseline.api].stream_fields[1:]
    if takes_stream_options and (refused := await refusal(learner, _plain(limit, wants_usage=True), plain)):
        learner.learn_feature("usage", Feature("refused", describe_failure(refused)))
    if refused := await refusal(learner, _plain(limit, temperature=0), plain):
        _fix(learner, "temperature", f"the server refuses temperature 0 ({describe_failure(refused)})")
    if limit > COUNTING_TOKENS:
        await _learn_least_limit(learner, COUNTING_TOKENS, limit, streamed=True)


async def learn_dialect(learner: Learner) -> None:
    """The settings that the first request did not have. Without probes, only the ping has any."""
    if learner.target.profile.probes:
        await learn_low_limits(learner)
        await _learn_sampling(learner)
    else:
        await _learn_least_limit(learner, PING_TOKENS, COUNTING_TOKENS, streamed=True)


async def learn_low_limits(learner: Learner) -> None:
    lowest = 2 if "one-token" in learner.target.profile.hunt.exclude else 1
    for streamed in (True, False):
        await _learn_least_limit(learner, lowest, COUNTING_TOKENS, streamed=streamed)


async def _learn_least_limit(learner: Learner, low: int, served: int, *, streamed: bool) -> None:
    """Bisects between a low limit and one that is served."""
    dialect = learner.baseline.dialect
    low = max(low, dialect.least_limit)
    control = _plain(served, streamed=streamed)
    if low >= served:
        return
    refused = await refusal(learner, _plain(low, streamed=streamed), control, warns=False)
    if not refused:
        return
    while served - low > 1:
        middle = (low + served) // 2
        if await refusal(learner, _plain(middle, streamed=streamed), control, warns=False):
            low = middle
        else:
            served = middle
    if low == 1 and not _is_4xx(refused):
        # A reply whose first token is also its last has a path of its own in an engine. No API forbids only that.
        await _report(learner, [refused])
        return
    _warn_of_status(learner, refused)
    change_dialect(learner, least_limit=served)


async def _learn_sampling(learner: Learner) -> None:
    """One request has all the fields, so that a server which takes them is asked only once."""
    excluded = learner.target.profile.hunt.exclude
    wanted = {name: fields for name, fields in _SAMPLING.items() if name not in excluded}
    lacks = apis.APIS[learner.baseline.api].lacks
    values = {field: _SAMPLE_VALUES[field] for name, fields in wanted.items() if name not in lacks for field in fields}
    plain = _plain(PING_TOKENS)
    if not values or not await refusal(learner, _plain(PING_TOKENS, extra=values), plain, warns=False):
        return
    for field, value in values.items():
        if refused := await refusal(learner, _plain(PING_TOKENS, extra={field: value}), plain):
            _fix(learner, field, f"the server refuses `{field}` ({describe_failure(refused)})")
            if field in _SAMPLING["penalties"]:
                learner.learn_feature("penalties", Feature("refused", describe_failure(refused)))


def _fix(learner: Learner, field: str, why: str) -> None:
    change_dialect(learner, fixed=learner.baseline.dialect.fixed | {field: why})


def change_dialect(learner: Learner, **changes: Any) -> None:
    baseline = learner.baseline
    learner.learn(dialects=baseline.dialects | {baseline.api: replace(baseline.dialect, **changes)})


async def refusal(learner: Learner, trial: Op, control: Op, *, warns: bool = True) -> Exchange | None:
    """The trial's failure, if it always fails while its control is served. Any other failure is a symptom."""
    failures: list[Exchange] = []
    for _ in range(_FAILURES_IN_A_ROW):
        exchange = await _ask(learner, trial)
        if answered(exchange) or not exchange.reply.error:
            await _report(learner, [*failures, exchange])
            return None
        failures.append(exchange)
        if _is_4xx(exchange):
            break
        await trio.sleep(min(_LONGEST_PAUSE_S, max(_PAUSE_S, exchange.retry_after)))
    controlled = await learner.ask(control)
    if not answered(controlled):
        await _report(learner, [failures[0], controlled])
        return None
    again = await _ask(learner, trial)
    if answered(again) or not again.reply.error:
        await _report(learner, [*failures, again])
        return None
    if warns:
        _warn_of_status(learner, again)
    return again


async def _ask(learner: Learner, op: Op) -> Exchange:
    """Only a rate limit is waited out, since a 503 may be the very refusal that is looked for."""
    exchange = await learner.target.ask(learner.addressed(op))
    if exchange.row.status == TOO_MANY_REQUESTS:
        return await learner.ask(op)
    return exchange


def _is_4xx(exchange: Exchange) -> bool:
    error = exchange.reply.error
    return error is not None and 400 <= error.code < 500


def _warn_of_status(learner: Learner, refused: Exchange) -> None:
    """The request is invalid on this server, and a 5xx for an invalid request warns."""
    if not _is_4xx(refused):
        invalid = replace(refused, op=replace(refused.op, expect=Expect(invalid=True)))
        learner.history.append(Probed(learner.history.now(), invalid))


async def _report(learner: Learner, exchanges: list[Exchange]) -> None:
    failures = [exchange for exchange in exchanges if not answered(exchange)]
    for exchange in failures:
        learner.history.append(Probed(learner.history.now(), exchange))
    if not answered(exchanges[-1]):
        await learner.target.confirm_alive()
