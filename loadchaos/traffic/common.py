"""One round for two servers: the requests that both take, each addressed to its own model."""

from msgspec.structs import replace

from loadchaos.data.baseline import SUPPORT_RANK, Baseline, Dialect, Feature
from loadchaos.data.profile import Load, Target
from loadchaos.data.verification import Marks, Means
from loadchaos.traffic import schedule
from loadchaos.traffic.recipe import Recipe


def common(one: Baseline, other: Baseline) -> Baseline:
    """What both servers can be sent, at the pace of the slower. A feature that only one was tried for is left out."""
    untried = Feature("absent", "it was not tried on both servers")
    features = {
        name: min((each.features.get(name, untried) for each in (one, other)), key=lambda f: SUPPORT_RANK[f.support])
        for name in one.features | other.features
    }
    sizes = {
        name: min(filter(None, (getattr(one, name), getattr(other, name))), default=0)
        for name in ("context", "slots", "kv_tokens")
    }
    waits = {
        name: max(getattr(one, name), getattr(other, name))
        for name in ("ttft_s", "gap_s", "prefill_s", "attention_s", "reasoning_tokens", "usual_reasoning")
    }
    adapters = [name for name in one.adapters if name in other.adapters]
    lora_ids = [each for each in one.lora_ids if each in other.lora_ids]
    dialects = {api: _stricter(one.dialect_on(api), other.dialect_on(api)) for api in one.dialects | other.dialects}
    return replace(one, features=features, adapters=adapters, lora_ids=lora_ids, dialects=dialects, **sizes, **waits)


def common_marks(one: Marks, other: Marks) -> Marks:
    """Both servers get the same bodies, so these ask only for what both give in the same way."""
    share = min(one.share, other.share)
    if (one.means.id_fields, one.means.streams_ids) == (other.means.id_fields, other.means.streams_ids):
        return Marks(share, replace(one.means, logprobs=one.means.logprobs and other.means.logprobs))
    return Marks(share, Means(logprobs=one.means.logprobs and other.means.logprobs))


def _stricter(one: Dialect, other: Dialect) -> Dialect:
    return Dialect(fixed=one.fixed | other.fixed, least_limit=max(one.least_limit, other.least_limit))


def for_side(recipe: Recipe, own: Baseline, settings: Target) -> Recipe:
    """The recipe's requests, with one server's names. Its replies are held to its own baseline."""
    names = ("model", "models", "adapter_names", "limit_field", "constraint_style", "call_id_form")
    forced = {"forced_token": own.forced_token, "forced_text": own.forced_text, "more_forced": own.more_forced}
    dialects = {
        api: replace(dialect, reasoning_field=own.dialect_on(api).reasoning_field, sealed=own.dialect_on(api).sealed)
        for api, dialect in recipe.baseline.dialects.items()
    }
    addressed = replace(recipe.baseline, dialects=dialects, **forced, **{name: getattr(own, name) for name in names})
    return replace(recipe, baseline=addressed, judged_by=own, extra=settings.extra, model_is_set=bool(settings.model))


def slice_of(load: Load, done_share: float, seconds: float, requests: int | None) -> Load:
    """A short part of a load, at the level that it has when this share of it is done."""
    if not load.stages:
        # Each slice would start a trace anew, so they have its mean rate.
        load = replace(load, arrivals="poisson") if load.arrivals == "trace" else load
        return replace(load, duration=None if requests else seconds, requests=requests)
    plan = schedule.stretches(load)
    level = schedule.level_at(plan, min(done_share, 0.999) * schedule.duration_s(load))
    load, is_open = replace(load, stages=[], duration=seconds, requests=requests), schedule.is_open(load)
    return replace(load, rate=max(level, 1 / seconds)) if is_open else replace(load, concurrency=max(1, round(level)))
