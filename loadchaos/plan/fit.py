"""Fitting a profile to a server: which features to probe, and what to leave out afterwards."""

from typing import cast

from msgspec.structs import replace

from loadchaos.apis.constraints import KINDS as CONSTRAINTS
from loadchaos.apis.constraints import STYLES, constraint_in_style
from loadchaos.data.baseline import Baseline, FeatureName
from loadchaos.data.ingredients import INGREDIENTS
from loadchaos.data.profile import Profile, Script, Workload
from loadchaos.data.units import Json
from loadchaos.inputs.requests_file import RequestsFile
from loadchaos.plan.recipe import ASSUMED_CONTEXT, Sizes

_FIELD_FEATURES: tuple[FeatureName, ...] = ("tools", "stop", "ignore_eos", "stop_token_ids", "n", "logit_bias")
_SAMPLED_BODIES = 200
_PROMPT_MARGIN = 400


def features_of(body: Json) -> set[FeatureName]:
    """The features that a body written by the user relies on."""
    used = {name for name in _FIELD_FEATURES if body.get(name)}
    response_format, choice = body.get("response_format"), body.get("tool_choice")
    if isinstance(response_format, dict) and response_format.get("type") in ("json_object", "json_schema"):
        used.add(response_format["type"])
    if choice == "required" or isinstance(choice, dict):
        used |= {"tool_required" if choice == "required" else "tool_named", "strict"}
    constraints = (constraint_in_style(body, style) for style in STYLES)
    return used | {cast(FeatureName, found[0]) for found in constraints if found}


def _kinds(workload: Workload) -> list[str]:
    if workload.kind == "structured":
        return [name.replace("_", "-") for name in workload.formats]
    return [f"tool-{choice}" for choice in workload.tool_choice] if workload.kind == "tools" else []


def wanted_features(profile: Profile) -> set[FeatureName]:
    """Only these are probed, which keeps the baseline short."""
    wanted: set[FeatureName] = set(profile.require)
    if not profile.probes:
        return wanted
    names = [] if profile.mode == "load" else [name for name in INGREDIENTS if name not in profile.hunt.exclude]
    bodies = [step.body for script in profile.scripts for step in script.steps]
    for workload in profile.workloads:
        names += [*_kinds(workload), *workload.ingredients, *(["completions"] if workload.api == "completions" else [])]
        bodies += [workload.extra, workload.body or {}]
        if workload.file:
            file = RequestsFile(workload.file)
            bodies += [file[index] for index in range(0, len(file), len(file) // _SAMPLED_BODIES + 1)]
    wanted.update(*(INGREDIENTS[name] for name in names), *map(features_of, bodies))
    if wanted & {"tools", "tool_required", "tool_named", "strict"} and (names or "strict" in wanted):
        wanted |= {"tools", "strict"}
    if "stop_token_ids" in wanted:
        wanted.add("logit_bias")
    return wanted | ({"ignore_eos"} if profile.chaos.cancel else set())


def obstacle(name: str, baseline: Baseline, stop_token_ids: list[int]) -> str:
    """Why an ingredient cannot be used on this server; empty if it can."""
    for feature in INGREDIENTS[name]:
        found = baseline.features.get(feature)
        # Unenforced, these would be sent as plain requests under another name.
        needs_effect = feature in ("logit_bias", "stop_token_ids", *CONSTRAINTS)
        if feature == "stop_token_ids" and stop_token_ids and not baseline.refuses(feature):
            continue
        if found is None and needs_effect:
            return "it needs the feature probes"
        if found and (baseline.refuses(feature) or (needs_effect and found.support != "enforced")):
            return f"refused: {found.why}" if found.support == "refused" else found.why
    if name in ("context-edge", "overlong") and not baseline.context:
        return "the context length is unknown; set target.context"
    if name == "other-model" and len(baseline.models) < 2:
        return "only one model is served"
    return ""


def fit_workloads(profile: Profile, baseline: Baseline) -> tuple[list[Workload], list[str]]:
    """The workloads without what the server refuses, and a line on each thing left out."""
    fitted: list[Workload] = []
    omitted: dict[str, str] = {}

    def usable(name: str) -> bool:
        if why := obstacle(name, baseline, profile.target.stop_token_ids):
            omitted[name] = why
        return not why

    for workload in profile.workloads:
        kinds = [kind for kind in _kinds(workload) if usable(kind)]
        if (_kinds(workload) and not kinds) or (workload.api == "completions" and not usable("completions")):
            continue
        workload = replace(
            workload,
            formats=[name for name in workload.formats if name.replace("_", "-") in kinds],
            tool_choice=[choice for choice in workload.tool_choice if f"tool-{choice}" in kinds],
            ingredients={name: share for name, share in workload.ingredients.items() if usable(name)},
        )
        if baseline.context:
            workload = _within(workload, max(1, baseline.context - _PROMPT_MARGIN), omitted)
        fitted.append(workload)
    return fitted, [f"{name}: {why}" for name, why in omitted.items()]


def _within(workload: Workload, longest: int, omitted: dict[str, str]) -> Workload:
    sweep, (low, high) = workload.sweep, workload.prompt_tokens
    sweeps_past = sweep is not None and sweep.over == "prompt_tokens" and sweep.stop > longest
    if sweep and sweeps_past:
        workload = replace(workload, sweep=replace(sweep, start=min(sweep.start, longest), stop=longest))
    if sweeps_past or high > longest:
        omitted[f"prompts over {longest:,} tokens"] = "they would not fit the context"
    return replace(workload, prompt_tokens=(min(low, longest), min(high, longest)))


def fit_scripts(profile: Profile, baseline: Baseline) -> tuple[list[Script], list[str]]:
    """The scripts whose every step the server takes, and a line on each that it does not."""
    fitted, omitted = [], []
    for script in profile.scripts:
        used = set[FeatureName]().union(*(features_of(step.body) for step in script.steps if not step.expect.invalid))
        if refused := sorted(name for name in used - {"strict"} if baseline.refuses(name)):
            omitted.append(f"script {script.name}: {refused[0]} is refused: {baseline.features[refused[0]].why}")
        else:
            fitted.append(script)
    return fitted, omitted


def sizes_for(baseline: Baseline, seconds: float) -> Sizes:
    """A long prompt and a long output that each keep this server busy for about `seconds`."""
    room = (baseline.context or ASSUMED_CONTEXT) * 3 // 4
    return Sizes(
        long_prompt=max(64, min(room, int(seconds / baseline.prefill_s))),
        long_output=max(64, min(room, int(seconds / baseline.gap_s))),
    )
