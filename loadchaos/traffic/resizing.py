"""The sizes that a profile states and a server cannot take. Each is changed, and the user is told."""

from msgspec import Struct
from msgspec.structs import replace

from loadchaos.data.baseline import Baseline
from loadchaos.data.profile import Profile, Workload
from loadchaos.traffic.sizes import ASSUMED_CONTEXT, room_of, sweep_levels

_PROMPT_MARGIN = 400
"""What a template, a task and a short reply take of the context."""


class Change(Struct, frozen=True):
    asked: str
    """What will not be sent, as in "requests with …"."""
    why: str


def resized(workload: Workload, baseline: Baseline, requests: int | None) -> tuple[Workload, list[Change]]:
    changes: list[Change] = []
    workload = _with_prompts_that_fit(workload, baseline, changes)
    if workload.kind != "custom":
        _note_limits_past_the_context(workload, baseline, changes)
    workload = _with_prefix_that_fits(workload, baseline, changes)
    workload = _with_least_limit(workload, baseline, changes)
    _note_a_sweep_that_ends_early(workload, baseline, requests, changes)
    return workload, changes


def size_notes(profile: Profile, baseline: Baseline) -> list[str]:
    """What to tell the user before the load starts."""
    return [
        f"The workload {workload.name} is sent without {change.asked}: {change.why}."
        for workload in profile.workloads
        for change in resized(workload, baseline.of(workload.model), profile.load.requests)[1]
    ]


def _longest_prompt(baseline: Baseline) -> int:
    return max(1, baseline.context - _PROMPT_MARGIN)


def _with_prompts_that_fit(workload: Workload, baseline: Baseline, changes: list[Change]) -> Workload:
    if not baseline.context:
        return workload
    longest, sweep, (low, high) = _longest_prompt(baseline), workload.sweep, workload.prompt_tokens
    if sweep and sweep.over == "prompt_tokens" and sweep.stop > longest:
        high = max(high, sweep.stop)
        workload = replace(workload, sweep=replace(sweep, start=min(sweep.start, longest), stop=longest))
    if high > longest:
        changes.append(Change(f"prompts over {longest:,} tokens", "they would not fit the context"))
    return replace(workload, prompt_tokens=(min(low, longest), min(workload.prompt_tokens[1], longest)))


def _with_prefix_that_fits(workload: Workload, baseline: Baseline, changes: list[Change]) -> Workload:
    asked, is_session = workload.prefix_tokens, workload.kind == "session"
    if not asked or not (is_session or workload.ingredients.get("shared-prefix")):
        return workload
    longest = max(1, room_of(baseline) - _PROMPT_MARGIN)
    if asked <= longest:
        return workload
    if not baseline.context:
        if is_session:
            why = f"the server states no context, so it is taken to be {ASSUMED_CONTEXT:,} tokens; set target.context"
            changes.append(Change(f"a history that grows after a prefix of {asked:,} tokens", why))
        return workload
    sent, limit = max(1, longest // 2), "context" if room_of(baseline) == baseline.context else "KV cache"
    why = f"the {limit} holds {room_of(baseline):,} tokens, so `prefix_tokens` is cut to {sent:,}"
    changes.append(Change(f"a prefix of {asked:,} tokens", why))
    return replace(workload, prefix_tokens=sent)


def _highest_limit(workload: Workload) -> int:
    if workload.sweep and workload.sweep.over == "max_tokens":
        return workload.sweep.stop
    return workload.max_tokens[1] if workload.max_tokens else 0


def _note_limits_past_the_context(workload: Workload, baseline: Baseline, changes: list[Change]) -> None:
    """Each request's limit is lowered as it is planned, since only then is its prompt known."""
    highest = _highest_limit(workload)
    if baseline.context and highest and highest + workload.prompt_tokens[0] > baseline.context:
        why = f"the context holds {baseline.context:,} tokens, so `max_tokens` is cut to what each prompt leaves"
        changes.append(Change(f"a limit of {highest:,} tokens", why))


def _note_a_sweep_that_ends_early(
    workload: Workload, baseline: Baseline, requests: int | None, changes: list[Change]
) -> None:
    sweep = workload.sweep
    levels = sweep_levels(sweep, requests, baseline) if sweep else []
    if sweep and levels and levels[-1] + sweep.step <= sweep.stop:
        why = f"the sweep is thinned to fit {requests:,} requests and the server's speed"
        changes.append(Change(f"prompts over {levels[-1]:,} tokens", why))


def _with_least_limit(workload: Workload, baseline: Baseline, changes: list[Change]) -> Workload:
    least, sweep = baseline.dialect.least_limit, workload.sweep
    change = Change(f"limits under {least:,} tokens", "the server refuses them, so `max_tokens` is raised to that")
    if sweep and sweep.over == "max_tokens" and sweep.start < least:
        changes.append(change)
        return replace(workload, sweep=replace(sweep, start=least, stop=max(least, sweep.stop)))
    if workload.max_tokens and workload.max_tokens[0] + baseline.reasoning_tokens < least:
        changes.append(change)
    return workload
