"""Groups of ops: a function of the recipe and an index, and so the same on any number of workers."""

import itertools
import json
from collections.abc import Iterator
from random import Random

from msgspec.structs import replace

from loadchaos.data.exchange import Exchange
from loadchaos.data.ingredients import CLIENTS, COMPANIONS, MODIFIERS
from loadchaos.data.op import Cue, Op
from loadchaos.data.profile import Script, Workload
from loadchaos.data.units import Json
from loadchaos.plan import clients, text
from loadchaos.plan.bodies import BUILDERS, Draft, as_completion, tool_result, user
from loadchaos.plan.modifiers import MODIFY, prompt_tokens
from loadchaos.plan.recipe import Recipe, merged, with_streaming

_DEFAULT_STREAM_SHARE = 0.8
_MASK = 2**64 - 1


def _mix(recipe: Recipe, index: int, salt: int) -> int:
    """SplitMix64: cheap enough for each worker to size every other worker's groups."""
    x = (recipe.seed * 0xD1342543DE82EF95 + (recipe.scope << 44) + (index << 3) + salt) * 0x9E3779B97F4A7C15 & _MASK
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    x = (x ^ x >> 27) * 0x94D049BB133111EB & _MASK
    return x ^ x >> 31


def _shape(recipe: Recipe, index: int) -> tuple[Workload, str]:
    """A group's workload, and the companion that follows its first request, if any."""
    workload = recipe.workloads[0]
    if len(recipe.workloads) > 1:
        draw = _mix(recipe, index, 0) / 2**64 * sum(each.weight for each in recipe.workloads)
        for workload in recipe.workloads:
            if (draw := draw - workload.weight) < 0:
                break
    shares = {name: share for name, share in workload.ingredients.items() if name in COMPANIONS}
    if workload.kind == "tools":
        shares["tool-result"] = workload.second_turn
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
    workload, companion = _shape(recipe, index)
    rng = Random(_mix(recipe, index, 2))
    drawn = {name for name, share in workload.ingredients.items() if rng.random() < share}
    if companion == "during-prefill":
        drawn.add("long-prompt")
    first = _request(recipe, workload, index, rng, drawn)
    manners = [name for name in CLIENTS if name in drawn]
    manner = rng.choice(manners) if manners else ""
    if not companion:
        return [clients.misbehave(first, rng, recipe.chaos, manner)]
    first = replace(first, tags=(*first.tags, companion))
    second = replace(first, name="b", start=Cue("end", of="a"))
    if companion == "twin":
        first, second = _twins(first, second, rng, recipe)
    elif companion == "tool-result":
        body = {key: value for key, value in first.body.items() if key != "tool_choice"}
        second = replace(second, follows="a", body=body)
    elif companion == "retry":
        return [clients.misbehave(first, rng, recipe.chaos, rng.choice(("leave-early", "leave-decoding"))), second]
    else:
        second = _request(recipe, workload, index, rng, drawn - {"long-prompt", "context-edge"})
        second = replace(second, name="b", start=Cue("sent", of="a", share=0.1), tags=(*second.tags, companion))
        if recipe.chaos.cancel or manner:
            second = replace(second, leave=rng.choice((None, Cue("sent", of="a", share=0.5))))
        return [first, second]
    return [clients.misbehave(op, rng, recipe.chaos, manner) for op in (first, second)]


def _request(recipe: Recipe, workload: Workload, index: int, rng: Random, drawn: set[str]) -> Op:
    baseline, sizes = recipe.baseline, recipe.sizes
    language = rng.choice(text.MULTIBYTE if "multibyte" in drawn else workload.languages)
    levels = sweep_levels(workload)
    over, level = workload.sweep.over if workload.sweep else "", levels[index % len(levels)]
    length = min(rng.randint(*workload.prompt_tokens), sizes.max_prompt_tokens or 2**31)
    notes = text.one_word(level) if over == "prompt_tokens" else text.filler(rng, length, language)
    draft = Draft(recipe, workload, index, rng, language, notes)
    BUILDERS[workload.kind](draft)
    for name in MODIFIERS if drawn else ():
        if name in drawn:
            MODIFY[name](draft)
            draft.tags.append(name)
    body = draft.body
    if over == "max_tokens":
        body["max_tokens"] = level
    if "max_tokens" in body and workload.kind != "custom":
        body["max_tokens"] = min(body["max_tokens"], sizes.max_tokens or 2**31)
        if baseline.context and "context-edge" not in drawn:
            body["max_tokens"] = min(body["max_tokens"], max(16, baseline.context - prompt_tokens(body)))
    if workload.kind != "custom" or workload.stream is not None:
        share = _DEFAULT_STREAM_SHARE if workload.stream is None else workload.stream
        body = with_streaming(body, rng.random() < share, baseline)
    if workload.model or "other-model" not in drawn:
        body["model"] = workload.model or baseline.model
    is_completion = workload.api == "completions" or ("prompt" in body and "messages" not in body)
    body = merged(as_completion(body) if is_completion else body, recipe.extra, workload.extra)
    saturated = ["saturate"] if "saturate" in recipe.ingredients else []
    return Op(
        body,
        name="a",
        api="completions" if is_completion else "chat",
        headers=draft.headers | workload.headers,
        expect=draft.expect,
        workload=workload.name,
        tags=(*draft.tags, *saturated, "streamed" if body.get("stream") is True else "not-streamed"),
        sweep=over,
        level=level,
    )


def _twins(first: Op, second: Op, rng: Random, recipe: Recipe) -> tuple[Op, Op]:
    """The same request twice, but for one thing: its format, the size of a past call, or streaming."""
    body: Json = first.body if first.choices > 1 or first.expect.invalid else first.body | {"temperature": 0}
    calls = [m for m in body.get("messages") or () if isinstance(m, dict) and m.get("tool_calls")]
    if "response_format" in body and "stop_token_ids" in body:
        other = merged(body, {"response_format": None})
    elif calls and first.tags[0].startswith("tool-") and rng.random() < 0.6:
        call = merged(
            calls[0]["tool_calls"][0], {"function": {"arguments": json.dumps({"notes": text.filler(rng, 80)})}}
        )
        other = body | {"messages": [m | {"tool_calls": [call]} if m is calls[0] else m for m in body["messages"]]}
    else:
        other = with_streaming(body, not first.streamed, recipe.baseline)
    tags = (
        *(tag for tag in first.tags if not tag.endswith("streamed")),
        "streamed" if other.get("stream") else "not-streamed",
    )
    return replace(first, body=body), replace(second, body=other, twin="a", tags=tags)


def scripted(recipe: Recipe, script: Script) -> list[Op]:
    """A script's steps as written, with the model and the profile's extra fields where a step has none."""
    defaults = merged({"model": recipe.baseline.model}, recipe.extra)
    ops = []
    for step in script.steps:
        op = replace(step, body=defaults | step.body, workload=step.workload or script.name)
        ops.append(op if recipe.chaos.cancel else replace(op, leave=None, read="promptly"))
    return ops


def continued(op: Op, before: Exchange) -> Op:
    """The op with the earlier reply appended, and a result for each call in it that was whole."""
    choice = before.reply.first
    calls = [
        {
            "id": call.id or f"call{n:05}",
            "type": "function",
            "function": {"name": call.name, "arguments": call.arguments},
        }
        for n, call in enumerate(choice.calls[:8])
        if call.name and _is_object(call.arguments)
    ]
    turns: list[Json] = [{"role": "assistant", "content": choice.content or "One moment."}, user("Go on.")]
    if calls:
        answered = {"role": "assistant", "content": choice.content, "tool_calls": calls}
        turns = [answered, *(tool_result(str(call["id"])) for call in calls)]
    return replace(op, follows="", body=op.body | {"messages": [*(op.body.get("messages") or ()), *turns]})


def _is_object(arguments: str) -> bool:
    try:
        return isinstance(json.loads(arguments), dict)
    except (ValueError, RecursionError):
        return False
