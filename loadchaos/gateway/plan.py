"""The rounds of a gateway's test, and their ops."""

from collections.abc import Iterable
from random import Random
from secrets import randbelow
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from loadchaos import apis
from loadchaos.apis.request import Request, user
from loadchaos.data import histogram
from loadchaos.data.baseline import Baseline
from loadchaos.data.op import Api, Cue, Expect, Op
from loadchaos.data.profile import Load, Profile, Workload
from loadchaos.data.record import AddedLatency
from loadchaos.data.upstream import Answer, Delta
from loadchaos.gateway.cases import CASES, Draft, Family
from loadchaos.traffic import per_api
from loadchaos.traffic.marker import PLACEHOLDER, marker, markers_in
from loadchaos.traffic.recipe import Recipe, Sweep

OUTAGE = "outage"
"""The round in which every request fails. `upstream.exclude` takes its name beside those of the cases."""
GATEWAY = "gateway"
"""The baseline has this feature, as absent, if nothing stands between the client and the upstream."""
LATENCY, CROWD, MIX = "latency", "capacity", "mix"
_CLIENTS = 16
_HEALTHY_BETWEEN = 5
"""So many sound requests go between two that fail, so that a circuit breaker has no reason to open yet."""
_OUTAGE_REQUESTS = 12
_WORDS = (" is", " the", " word", " to", " repeat.")
_LATENCY_GAP_S, _STAGGER_S = 0.02, 0.5


class Planned(NamedTuple):
    label: str
    sweep: Sweep
    load: Load


def obstacle(name: str, api: Api, profile: Profile) -> str:
    """Why a case cannot be sent through this API; empty if it can."""
    case, spec = CASES[name], apis.APIS[api]
    if name in profile.upstream.exclude or case.family in profile.upstream.exclude:
        return "it is in upstream.exclude"
    if case.family == "cancel" and not profile.chaos.cancel:
        return "the profile has chaos.cancel: 0"
    is_lacking = case.needs in spec.lacks or (case.needs == "stop" and not spec.has_stops)
    return "the API has no field for it" if is_lacking or (case.needs == "chat" and api != apis.DEFAULT) else ""


def sweep(profile: Profile, baseline: Baseline, *families: Family) -> Sweep:
    """Each case of these families, on each API that the gateway has, streamed and not."""
    return [
        (name, api, streamed)
        for api in per_api.conversing(baseline)
        for name, case in CASES.items()
        if case.family in families and not obstacle(name, api, profile)
        for streamed in (True, False)
        if case.streamed in (None, streamed)
    ]


def clients(profile: Profile) -> int:
    return min(_CLIENTS, most_clients(profile))


def most_clients(profile: Profile) -> int:
    return profile.load.concurrency or 64


def once_each(label: str, entries: Sweep, profile: Profile, baseline: Baseline) -> Planned:
    plain = [("plain", baseline.api, True)] * _HEALTHY_BETWEEN
    spaced = [each for entry in entries for each in (entry, *plain * (CASES[entry[0]].family == "failure"))]
    return Planned(label, spaced, Load(requests=len(spaced), concurrency=clients(profile)))


def latency(profile: Profile, baseline: Baseline, seconds: float) -> list[Planned]:
    levels = sorted({1, max(1, most_clients(profile) // 8), most_clients(profile)})
    return [Planned(LATENCY, [("plain", baseline.api, True)], Load(seconds, concurrency=level)) for level in levels]


def crowd(profile: Profile, baseline: Baseline) -> Planned:
    count = most_clients(profile)
    return Planned(CROWD, [("plain", baseline.api, True)], Load(requests=count, concurrency=count))


def mix(profile: Profile, baseline: Baseline, seconds: float) -> Planned:
    entries = sweep(profile, baseline, "request", "reply", "cancel", "failure")
    return Planned(MIX, entries, Load(seconds, concurrency=clients(profile)))


def outage(baseline: Baseline) -> Planned:
    return Planned(OUTAGE, [("500", baseline.api, False)], Load(requests=_OUTAGE_REQUESTS, concurrency=4))


def forwarding_s(added: Iterable[AddedLatency]) -> int:
    """In whole seconds, so that a seed gives the same cancels on every gateway that is not slow."""
    return round(max((histogram.percentile_s(each.first, 90) or 0 for each in added), default=0))


def recipe_of(base: Recipe, planned: Planned, scope: int, forwarding_s: float = 0.0) -> Recipe:
    # The sender needs a workload to run its clients, and `op` does not read it.
    return replace(
        base, scope=scope, kind="gateway", label=planned.label, sweep=planned.sweep, load=planned.load, scripts=[],
        workloads=[Workload()], ingredients=[], forwarding_s=forwarding_s,
    )  # fmt: skip


def op(recipe: Recipe, index: int) -> Op:
    rng = Random(f"{recipe.seed} {recipe.scope} {index}")
    name, api, streamed = recipe.sweep[index % len(recipe.sweep)]
    names, start = [name], Cue()
    if recipe.label == MIX:
        names, api, streamed = _drawn(recipe.sweep, rng)
    question = Request(turns=[user(f"Repeat {PLACEHOLDER} please.")], streamed=streamed)
    draft = Draft(rng, question, Answer([Delta(each) for each in (PLACEHOLDER, *_WORDS)], gap=0.002))
    draft.ask(model=recipe.baseline.model, max_tokens=rng.randint(1000, 4000))
    for each in names:
        CASES[each].apply(draft)
    if draft.leave and draft.leave.event == "sent":
        draft.leave = replace(draft.leave, delay=draft.leave.delay + recipe.forwarding_s)
        draft.say(first=draft.answer.first + recipe.forwarding_s)
    if recipe.label == LATENCY:
        # Requests that start together would wait for each other in the tester, and that would count as the gateway's.
        if index < (streams := recipe.load.concurrency or 1):
            start = Cue(delay=round(_STAGGER_S * index / streams, 4))
        words = [_WORDS[number % len(_WORDS)] for number in range(rng.randint(12, 36))]
        draft.say(PLACEHOLDER, *words, first=round(rng.uniform(0.02, 0.08), 3), gap=_LATENCY_GAP_S)
    draft.say(
        patience=recipe.patience_s or draft.answer.patience,
        waits_for=(recipe.load.concurrency or 0) * (recipe.label == CROWD),
        amid_failures=any(CASES[each].family in ("failure", "cancel") for each, _, _ in recipe.sweep),
    )
    family = recipe.label if recipe.label in (LATENCY, CROWD, OUTAGE) else CASES[names[-1]].family
    return replace(
        apis.with_extra(apis.encode(draft.request, api), recipe.extra),
        name="a",
        start=start,
        upstream=draft.answer,
        leave=draft.leave,
        how="rst" if draft.leave and rng.random() < recipe.chaos.reset else "fin",
        expect=Expect(may_refuse="any" if any(CASES[each].is_optional for each in names) else ""),
        workload=family if api == apis.DEFAULT else per_api.qualified(family, api),
        tags=tuple(names),
    )


def _drawn(entries: Sweep, rng: Random) -> tuple[list[str], Api, bool]:
    """A few cases of the request, and one that decides the answer."""
    (family,) = rng.choices(("reply", "failure", "cancel"), (0.88, 0.1, 0.02))
    name, api, streamed = rng.choice([each for each in entries if CASES[each[0]].family == family] or entries)
    others = _names(each for each in entries if each[1:] == (api, streamed) and CASES[each[0]].family == "request")
    return list(dict.fromkeys([*rng.sample(others, min(len(others), rng.randint(0, 3))), name])), api, streamed


def _names(entries: Iterable[tuple[str, Api, bool]]) -> list[str]:
    # The long prompt would be most of a run's bytes.
    return [name for name, _, _ in entries if name != "long-prompt"]


def with_fresh_marker(op: Op) -> tuple[Op, str]:
    """The op with a marker that no request has had, so that no cache answers it, and that marker.

    A prompt without a marker gets one at the end of its last text, since the upstream knows a request by it.
    """
    if not markers_in(str(op.body)):
        turns = apis.turns_of(op)
        last = max((at for at, turn in enumerate(turns) if turn.text is not None), default=None)
        marked = [turn.with_suffix(f" {PLACEHOLDER}") if at == last else turn for at, turn in enumerate(turns)]
        op = apis.changed(op, Request(turns=marked if last is not None else [*turns, user(PLACEHOLDER)]))
    fresh = marker(randbelow(26**6), randbelow(26**8))
    return with_marker(op, fresh), fresh


def with_marker(op: Op, new: str) -> Op:
    written = msgspec.json.encode(op).decode()
    for old in set(markers_in(written)):
        written = written.replace(old, new)
    return msgspec.json.decode(written, type=Op)
