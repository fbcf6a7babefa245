"""What holds on each API. A server may enforce a feature on one API and ignore it on the next, so each is probed.

The baseline's own features are those of `baseline.api`. Another API's have names such as `stop on messages`.
"""

from typing import cast

from msgspec.structs import replace

from loadchaos.apis import APIS, CONVERSING, DEFAULT, EMBEDDING
from loadchaos.data.baseline import Baseline, Habit
from loadchaos.data.op import Api

_ON = " on "
_OF_THE_SERVER = {*APIS, "chains", "reasoning", "health", "gauges"}
"""These features are the same whichever API a request uses."""
_OF_ONE_API: set[Habit] = {"sends-done", "counts-prompts-alike", "counts-right", "totals-add-up"}
STREAMED, WHOLE = "streamed", "not streamed"
"""Under these names, the baseline keeps the prompt tokens of one request that was sent both ways."""


def qualified(name: str, api: Api) -> str:
    return f"{name}{_ON}{api}"


def unqualified(key: str) -> tuple[str, Api | None]:
    name, _, api = key.partition(_ON)
    return name, cast(Api, api) or None


def probed_as(api: Api) -> Api:
    return APIS[api].features_of or api


def baseline_on(baseline: Baseline, api: Api) -> Baseline:
    """The baseline as it holds for requests through this API."""
    if api == baseline.api or probed_as(api) == baseline.api:
        return baseline
    api = probed_as(api)
    suffix, counts = f"{_ON}{api}", baseline.prompt_tokens
    features = {
        key.removesuffix(suffix): feature
        for key, feature in baseline.features.items()
        if key in _OF_THE_SERVER or key.endswith(suffix)
    }
    habits = baseline.habits - _OF_ONE_API
    if counts.get(STREAMED + suffix, -1) == counts.get(WHOLE + suffix):
        habits.add("counts-prompts-alike")
    if baseline.enforces("reasoning") and not baseline.enforces("reasoning" + suffix):
        habits.add("thinks-unseen")
    dialects = baseline.dialects and baseline.dialects | {api: baseline.dialect_on(api)}
    return replace(
        baseline, api=api, features=features, habits=habits, prompt_tokens={}, limit_field="", dialects=dialects
    )


def absence(baseline: Baseline, api: Api) -> str:
    """Why the server cannot be sent requests through this API; empty if it can, or if that is not known."""
    return baseline.features[api].why if baseline.refuses(api) else ""


def conversing(baseline: Baseline) -> list[Api]:
    """The APIs that were seen to take a conversation."""
    return [api for api in CONVERSING if baseline.enforces(api) or api == baseline.api == DEFAULT]


def embedder(baseline: Baseline) -> Baseline | None:
    """The model that embeds: the target's own, or else one that the profile names."""
    return next((model for model in (baseline, *baseline.others.values()) if model.enforces(EMBEDDING)), None)
