"""Fitting a profile to a server: which features to probe, and what to leave out afterwards."""

from msgspec.structs import replace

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
    wanted = set(profile.require)
    if not profile.probes:
        return wanted
    names = [] if profile.mode == "load" else [name for name in INGREDIENTS if name not in profile.hunt.exclude]
    ops = [step for script in profile.scripts for step in script.steps]
    for workload in profile.workloads:
        names += [*(KIND_OF_VARIANT[each] for each in (*variants(workload), workload.api)), *workload.ingredients]
        bodies = [workload.extra, workload.body or {}]
        if workload.file:
            file = RequestsFile(workload.file)
            bodies += [file[index] for index in range(0, len(file), len(file) // _SAMPLED_BODIES + 1)]
        ops += [Op(body, api=workload.api) for body in bodies]
    wanted.update(*(INGREDIENTS[name].needs for name in names), *map(features_of, ops))
    wanted.update(*[FEATURES[name].probed_with for name in wanted])
    # The cancel experiments need a reply that goes on until its client leaves.
    return wanted | ({"ignore_eos"} if profile.chaos.cancel else set())


def fit_workloads(profile: Profile, baseline: Baseline) -> tuple[list[Workload], list[str]]:
    """The workloads without what the server refuses, and a line on each thing left out."""
    fitted: list[Workload] = []
    omitted: dict[str, str] = {}

    def usable(name: str) -> bool:
        if why := obstacle(name, baseline, profile.target.stop_token_ids):
            omitted[name] = why
        return not why

    for workload in profile.workloads:
        kept = [variant for variant in variants(workload) if usable(KIND_OF_VARIANT[variant])]
        if not kept or not usable(KIND_OF_VARIANT[workload.api]):
            continue
        workload = replace(
            workload,
            formats=[name for name in workload.formats if name in kept],
            tool_choice=[choice for choice in workload.tool_choice if choice in kept],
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
        used = set[str]().union(*(features_of(step) for step in script.steps if not step.expect.invalid))
        if refused := sorted(name for name in used if baseline.refuses(name)):
            omitted.append(f"script {script.name}: {refused[0]} is refused: {baseline.features[refused[0]].why}")
        else:
            fitted.append(script)
    return fitted, omitted
