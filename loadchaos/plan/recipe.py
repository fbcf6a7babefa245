"""What one round sends."""

from msgspec import Struct, field

from loadchaos.data.baseline import Baseline
from loadchaos.data.ingredients import INVALID
from loadchaos.data.profile import Chaos, Load, Profile, Script, Workload
from loadchaos.data.record import RoundKind
from loadchaos.data.units import Json

ASSUMED_CONTEXT = 4096
"""For sizing requests, where the server does not state its context length."""


class Sizes(Struct, frozen=True):
    """What "long" means on this server, and the caps on every request."""

    long_prompt: int = 1500
    long_output: int = 1000
    max_tokens: int | None = None
    max_prompt_tokens: int | None = None


class Recipe(Struct, frozen=True):
    seed: int
    scope: int
    """Rounds with the same seed and scope send the same requests."""
    kind: RoundKind = "load"
    label: str = "load"
    workloads: list[Workload] = []
    load: Load = field(default_factory=Load)
    chaos: Chaos = field(default_factory=Chaos)
    scripts: list[Script] = []
    baseline: Baseline = field(default_factory=Baseline)
    sizes: Sizes = Sizes()
    extra: Json = {}
    stop_token_ids: list[int] = []
    ingredients: list[str] = []

    @property
    def sends_invalid(self) -> bool:
        expects = [each.expect for each in self.workloads] + [
            step.expect for each in self.scripts for step in each.steps
        ]
        by_ingredient = any(name in INVALID for each in self.workloads for name in each.ingredients)
        return by_ingredient or any(expect.invalid or (expect.status or 200) != 200 for expect in expects)


def first_recipe(profile: Profile, baseline: Baseline) -> Recipe:
    """The profile's load as it is written."""
    return Recipe(
        profile.seed or 0,
        scope=1,
        workloads=profile.workloads,
        load=profile.load,
        chaos=profile.chaos,
        scripts=profile.scripts,
        baseline=baseline,
        sizes=Sizes(long_prompt=min(1500, (baseline.context or ASSUMED_CONTEXT) // 2)),
        extra=profile.target.extra,
        stop_token_ids=profile.target.stop_token_ids,
    )


def merged(body: Json, *extras: Json) -> Json:
    """The body with each set of extra fields laid over it. Objects merge, and null removes a field."""
    for extra in filter(None, extras):
        body = dict(body)
        for key, value in extra.items():
            if value is None:
                body.pop(key, None)
            elif isinstance(value, dict) and isinstance(body.get(key), dict):
                body[key] = merged(body[key], value)
            else:
                body[key] = value
    return body


def with_streaming(body: Json, streamed: bool, baseline: Baseline) -> Json:
    body = {key: value for key, value in body.items() if key not in ("stream", "stream_options")}
    if streamed:
        body["stream"] = True
        if not baseline.refuses("usage"):
            body["stream_options"] = {"include_usage": True}
    return body
