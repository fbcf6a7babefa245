"""Groups of ops: a function of the recipe and an index, and so the same on any number of workers."""

import itertools
from collections.abc import Iterator
from random import Random

from msgspec.structs import replace

from loadchaos import apis
from loadchaos.data.exchange import Exchange
from loadchaos.data.op import Expect, Op
from loadchaos.data.profile import Script, Workload
from loadchaos.plan import text
from loadchaos.plan.draft import BUILDERS, Draft
from loadchaos.plan.ingredients import CLIENTS, INGREDIENTS, MODIFIERS, PAIRS, TOOL_SHAPES, kinds
from loadchaos.plan.ingredients.clients import misbehave
from loadchaos.plan.ingredients.conditions import SATURATE, with_streaming_tag
from loadchaos.plan.ingredients.modifiers import modify
from loadchaos.plan.ingredients.pairs import Pair
from loadchaos.plan.recipe import Recipe

_PAIR_MAKERS = {name: each.apply for name, each in PAIRS.items()} | {
    name: shape.pair for name, shape in TOOL_SHAPES.items() if shape.pair
}
_MULTIBYTE = {name for name, each in INGREDIENTS.items() if each.multibyte}
_DEFAULT_STREAM_SHARE = 0.8
_MASK = 2**64 - 1


def _mix(recipe: Recipe, index: int, salt: int) -> int:
    """SplitMix64: cheap enough for each worker to size every other worker's groups."""
    x = (recipe.seed * 0xD1342543DE82EF95 + (recipe.scope << 44) + (index << 3) + salt) * 0x9E3779B97F4A7C15 & _MASK
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    x = (x ^ x >> 27) * 0x94D049BB133111EB & _MASK
    return x ^ x >> 31


def _shape(recipe: Recipe, index: int) -> tuple[Workload, str]:
    """A group's workload, and the ingredient that gives it a second request, if any."""
    workload = recipe.workloads[0]
    if len(recipe.workloads) > 1:
        draw = _mix(recipe, index, 0) / 2**64 * sum(each.weight for each in recipe.workloads)
        for workload in recipe.workloads:
            if (draw := draw - workload.weight) < 0:
                break
    shares = {name: share for name, share in workload.ingredients.items() if name in PAIRS}
    if workload.kind == "tools":
        shares |= {name: getattr(workload, shape.setting) for name, shape in TOOL_SHAPES.items() if shape.pair}
    draw = _mix(recipe, index, 1) / 2**64 if shares else 1
    return workload, next((name for name, share in shares.items() if (draw := draw - share) < 0), "")


def allotment(recipe: Recipe) -> Iterator[tuple[int, int]]:
    """Each group's index and how many of its ops to send, so that they add up to `load.requests` exactly."""
    left = recipe.load.requests
    for index in itertools.count():
        size = 2 if left is None else min(left, 1 + bool(_shape(recipe, index)[1]))
        if not size:
            return
        yield index, size
        left = left and left - size


def sweep_levels(workload: Workload) -> range:
    sweep = workload.sweep
    return range(sweep.start, sweep.stop + 1, sweep.step) if sweep else range(1)


def group(recipe: Recipe, index: int) -> list[Op]:
    workload, pairing = _shape(recipe, index)
    rng = Random(_mix(recipe, index, 2))
    drawn = {name for name, share in workload.ingredients.items() if rng.random() < share}
    drawn.update(
        [brought for name in (*drawn.difference(PAIRS), pairing) if name for brought in INGREDIENTS[name].brings]
    )
    draft = _draft(recipe, workload, index, rng, drawn)
    first = _op(recipe, draft, pairing)
    clients = [name for name in CLIENTS if name in drawn]
    client = rng.choice(clients) if clients else ""
    if not pairing:
        return [misbehave(first, rng, recipe.chaos, client)]

    def another(without: set[str]) -> Op:
        return _op(recipe, _draft(recipe, workload, index, rng, drawn - without), pairing)

    return _PAIR_MAKERS[pairing](Pair(first, draft, recipe.chaos, client, another))


def _swept(workload: Workload, index: int) -> int:
    levels = sweep_levels(workload)
    return levels[index % len(levels)]


def _draft(recipe: Recipe, workload: Workload, index: int, rng: Random, drawn: set[str]) -> Draft:
    baseline, sizes, over = recipe.baseline, recipe.sizes, workload.sweep.over if workload.sweep else ""
    language = rng.choice(workload.languages if drawn.isdisjoint(_MULTIBYTE) else text.MULTIBYTE)
    length = min(rng.randint(*workload.prompt_tokens), sizes.max_prompt_tokens or 2**31)
    notes = text.one_word(_swept(workload, index)) if over == "prompt_tokens" else text.filler(rng, length, language)
    draft = Draft(workload, baseline, sizes, recipe.stop_token_ids, recipe.scope, index, rng, language, notes)
    BUILDERS[workload.kind](draft)
    for name in _modifiers_in(drawn):
        modify(draft, name)
    request = draft.request
    if over == "max_tokens":
        request.max_tokens = _swept(workload, index)
    if request.max_tokens and workload.kind != "custom":
        request.max_tokens = min(request.max_tokens, sizes.max_tokens or 2**31)
        if baseline.context and not draft.overruns_context:
            request.max_tokens = min(request.max_tokens, max(16, baseline.context - draft.prompt_tokens()))
    if workload.kind != "custom" or workload.stream is not None:
        request.streamed = rng.random() < (_DEFAULT_STREAM_SHARE if workload.stream is None else workload.stream)
    request.wants_usage = not baseline.refuses("usage")
    request.model = workload.model or request.model or baseline.model
    return draft


def _modifiers_in(drawn: set[str]) -> list[str]:
    return [name for name in MODIFIERS if name in drawn] if drawn else []


def _op(recipe: Recipe, draft: Draft, pairing: str) -> Op:
    workload, modifiers = draft.workload, draft.modifiers
    saturated = [SATURATE.name] if SATURATE.name in recipe.ingredients else []
    op = Op(
        draft.base.body,
        name="a",
        api=draft.api,
        headers=draft.headers | workload.headers,
        expect=Expect(invalid=True) if any(MODIFIERS[name].invalid for name in modifiers) else draft.expect,
        workload=workload.name,
        tags=(*kinds.names_in(draft), *modifiers, *saturated),
        sweep=workload.sweep.over if workload.sweep else "",
        level=_swept(workload, draft.index),
    )
    op = with_streaming_tag(apis.with_extra(apis.changed(op, draft.request), recipe.extra, workload.extra))
    return replace(op, tags=(*op.tags, pairing)) if pairing else op


def scripted(recipe: Recipe, script: Script) -> list[Op]:
    """A script's steps as written, with the model and the profile's extra fields where a step has none."""
    ops = []
    for step in script.steps:
        op = replace(
            apis.with_defaults(step, recipe.baseline.model, recipe.extra), workload=step.workload or script.name
        )
        ops.append(op if recipe.chaos.cancel else replace(op, leave=None, read="promptly"))
    return ops


def continued(op: Op, before: Exchange) -> Op:
    """The op with the earlier reply appended, and a result for each call in it that was whole."""
    op = replace(apis.next_turn(op, before.reply), follows="")
    if any(turn.role == "tool" for turn in apis.turns_of(op)[-1:]):
        return op
    return replace(op, tags=tuple(tag for tag in op.tags if tag not in TOOL_SHAPES or not TOOL_SHAPES[tag].pair))
