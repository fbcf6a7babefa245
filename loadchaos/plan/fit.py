"""Fitting a profile to a server: which features to probe, and what to leave out afterwards."""

from msgspec.structs import replace

from loadchaos.apis import promises_of
from loadchaos.data.baseline import Baseline
from loadchaos.data.op import Op
from loadchaos.data.profile import Profile, Script, Workload
from loadchaos.inputs.requests_file import RequestsFile
from loadchaos.plan.draft import variants
from loadchaos.plan.features import FEATURES, features_of
from loadchaos.plan.ingredients import INGREDIENTS, obstacle
from loadchaos.plan.ingredients.kinds import KIND_OF_VARIANT

_SAMPLED_BODIES = 200
_PROMPT_MARGIN = 400


def wanted_features(profile: Profile) -> set[str]:
    """Only these are probed, which keeps the baseline short."""
    wanted = set(profile.require).union(*(FEATURES[name].tried_on for name in profile.require))
    if not profile.probes:
        return wanted
    names = [] if profile.mode == "load" else [name for name in INGREDIENTS if name not in profile.hunt.exclude]
    ops = _steps(profile)
    for workload in profile.workloads:
        names += [*(KIND_OF_VARIANT[each] for each in (*variants(workload), workload.api)), *workload.ingredients]
        # A session uses tools where the server has them.
        names += [KIND_OF_VARIANT["auto"]] if workload.kind == "session" else []
        ops += _own_requests(workload)
    wanted.update(*(INGREDIENTS[name].needs for name in names), *map(features_of, ops))
    wanted.update(*[FEATURES[name].probed_with for name in wanted])
    # The cancel experiments need a reply that goes on until its client leaves.
    return wanted | ({"ignore_eos"} if profile.chaos.cancel else set())


def essential_features(profile: Profile) -> set[str]:
    """These are probed however long it takes: those that the profile requires, and those that its scripts rely on."""
    names = set(profile.require).union(*map(features_of, _steps(profile)))
    return names.union(*(FEATURES[name].probed_with for name in names), *(FEATURES[name].tried_on for name in names))


def named_models(profile: Profile, baseline: Baseline) -> list[str]:
    """The other models to which the profile sends valid requests."""
    ops = [step for step in _steps(profile) if not step.expect.invalid and step.expect.status in (None, 200)]
    for workload in profile.workloads:
        # A model that the user names elsewhere takes the place of the one in a custom body.
        is_overruled = workload.model or profile.target.model
        ops += [Op(workload.extra)] if is_overruled else _own_requests(workload)
    in_bodies = {promises_of(op).model for op in ops}.intersection(baseline.models)
    return sorted(in_bodies.union(workload.model for workload in profile.workloads) - {"", baseline.model})


def _steps(profile: Profile) -> list[Op]:
    return [step for script in profile.scripts for step in script.steps]


def _own_requests(workload: Workload) -> list[Op]:
    """The bodies and extra fields that the user wrote; of a long file, a sample."""
    bodies = [workload.extra, workload.body or {}]
    if workload.file:
        file = RequestsFile(workload.file)
        bodies += [file[index] for index in range(0, len(file), len(file) // _SAMPLED_BODIES + 1)]
    return [Op(body, api=workload.api) for body in bodies]


def fit_workloads(profile: Profile, baseline: Baseline) -> tuple[list[Workload], list[str]]:
    """The workloads without what their models refuse, and a line on each thing left out."""
    fitted: list[Workload] = []
    lines: dict[str, None] = {}
    for workload in profile.workloads:
        own, omitted = baseline.of(workload.model), dict[str, str]()
        if kept := _fit(workload, own, profile.target.stop_token_ids, omitted):
            fitted.append(kept)
        of_model = "" if own is baseline else f" for the model {own.model}"
        lines |= dict.fromkeys(f"{name}{of_model}: {why}" for name, why in omitted.items())
    return fitted, list(lines)


def _fit(workload: Workload, baseline: Baseline, stop_token_ids: list[int], omitted: dict[str, str]) -> Workload | None:
    def usable(name: str) -> bool:
        if why := obstacle(name, baseline, stop_token_ids):
            omitted[name] = why
        return not why

    kept = [variant for variant in variants(workload) if usable(KIND_OF_VARIANT[variant])]
    if not kept or not usable(KIND_OF_VARIANT[workload.api]):
        return None
    workload = replace(
        workload,
        formats=[name for name in workload.formats if name in kept],
        tool_choice=[choice for choice in workload.tool_choice if choice in kept],
        ingredients={name: share for name, share in workload.ingredients.items() if usable(name)},
    )
    return _within(workload, max(1, baseline.context - _PROMPT_MARGIN), omitted) if baseline.context else workload


def _within(workload: Workload, longest: int, omitted: dict[str, str]) -> Workload:
    sweep, (low, high) = workload.sweep, workload.prompt_tokens
    sweeps_past = sweep is not None and sweep.over == "prompt_tokens" and sweep.stop > longest
    if sweep and sweeps_past:
        workload = replace(workload, sweep=replace(sweep, start=min(sweep.start, longest), stop=longest))
    is_prefix_too_long = workload.kind == "session" and (workload.prefix_tokens or 0) > longest
    if is_prefix_too_long:
        workload = replace(workload, prefix_tokens=max(1, longest // 2))
    if sweeps_past or is_prefix_too_long or high > longest:
        omitted[f"prompts over {longest:,} tokens"] = "they would not fit the context"
    return replace(workload, prompt_tokens=(min(low, longest), min(high, longest)))


def fit_scripts(profile: Profile, baseline: Baseline) -> tuple[list[Script], list[str]]:
    """The scripts whose every step the server takes, and a line on each that it does not."""
    fitted, omitted = [], []
    for script in profile.scripts:
        steps = [(step, baseline.of(promises_of(step).model)) for step in script.steps if not step.expect.invalid]
        used = [(name, own) for step, own in steps for name in sorted(features_of(step))]
        if refused := [f"{name} is refused: {own.features[name].why}" for name, own in used if own.refuses(name)]:
            omitted.append(f"script {script.name}: {refused[0]}")
        else:
            fitted.append(script)
    return fitted, omitted
