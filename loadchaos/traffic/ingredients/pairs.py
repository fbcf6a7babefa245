"""The ingredients that add a second request to a group."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from random import Random

from msgspec.structs import replace

from loadchaos import apis
from loadchaos.apis.request import Request
from loadchaos.data.exchange import Exchange
from loadchaos.data.op import Cue, Op
from loadchaos.data.profile import Chaos
from loadchaos.data.units import Json
from loadchaos.traffic import salts, text
from loadchaos.traffic.draft import Draft
from loadchaos.traffic.ingredients import effects
from loadchaos.traffic.ingredients.clients import misbehave
from loadchaos.traffic.ingredients.conditions import with_streaming_tag
from loadchaos.traffic.ingredients.entry import Applied, Ingredient, entry
from loadchaos.traffic.ingredients.modifiers import lengthen


@dataclass(frozen=True)
class Pair:
    """What a group of two is made from. Its requests are named `a` and `b`."""

    first: Op
    draft: Draft
    """That of the first request."""
    chaos: Chaos
    client: str
    """The client ingredient that was drawn for the group, if any."""
    another: Callable[[set[str]], Op]
    """Makes a new request of the same workload, without these ingredients."""
    elsewhere: Callable[[], list[Op]] = list
    """Makes the first request through each other API that takes all of it."""
    extra: Json = field(default_factory=dict)
    """The profile's extra fields, for a request that is not made from the draft."""

    def misbehave(self, *ops: Op) -> list[Op]:
        return [misbehave(op, self.draft.rng, self.chaos, self.client) for op in ops]


PAIRS: dict[str, Applied[Callable[[Pair], list[Op]]]] = {}
"""A group has at most one of these."""
CUT_ANSWER, ACROSS_SALTS = "cut-answer", "across-salts"
_LONG_PROMPT = 400
"""The first try of a longer one is left in its prefill, where a cancel can come between two chunks."""
_CHARS_PER_TOKEN = 4
"""JSON takes fewer, so a cut that is counted back from the end by this measure stays inside it."""


def after(first: Op) -> Op:
    """The same request again, sent when the first has ended."""
    return replace(first, name="b", start=Cue("end", of="a"))


def without(op: Op, tag: str) -> Op:
    return replace(op, tags=tuple(each for each in op.tags if each != tag))


def second_turn(pair: Pair) -> list[Op]:
    second = apis.changed(after(pair.first), Request(tool_choice=""))
    return pair.misbehave(pair.first, replace(second, follows="a"))


@entry(
    PAIRS,
    Ingredient(
        "twin",
        "pair",
        "The request is repeated with one thing changed, and the replies are compared.",
        acted=lambda op, row: op.twin != "" and effects.finished(op, row),
        weight=3,
    ),
)
def _twin(pair: Pair) -> list[Op]:
    first, rng, promises = pair.first, pair.draft.rng, apis.promises_of(pair.first)
    if promises.choices == 1 and not first.expect.invalid:
        first = apis.changed(first, Request(temperature=0))
    turns = pair.draft.request.turns or []
    if promises.json and promises.stop_token_ids:
        change = Request(json="")
    elif promises.templated and any(turn.calls for turn in turns) and rng.random() < 0.6:
        arguments = json.dumps({"notes": text.filler(rng, 80)})
        longer = [
            replace(turn, calls=tuple(replace(call, arguments=arguments) for call in turn.calls)) for turn in turns
        ]
        change = Request(turns=longer)
    else:
        change = Request(streamed=not promises.streamed, wants_usage=pair.draft.request.wants_usage)
    second = with_streaming_tag(apis.changed(after(first), change))
    return pair.misbehave(first, replace(second, twin="a"))


@entry(
    PAIRS,
    Ingredient(
        "retry",
        "pair",
        "The client leaves, and at once sends the same request again.",
        acted=lambda op, row: op.leave is not None and effects.left(op, row),
        leaves=True,
    ),
)
def _retry(pair: Pair) -> list[Op]:
    rng = pair.draft.rng
    if apis.prompt_tokens(pair.first) <= _LONG_PROMPT:
        left = misbehave(pair.first, rng, pair.chaos, rng.choice(("leave-early", "leave-decoding")))
    else:
        late_in_the_wait = Cue("sent", share=round(rng.uniform(0.3, 0.95), 2))
        left = replace(misbehave(pair.first, rng, pair.chaos, "leave-early"), leave=late_in_the_wait)
    return [left, after(pair.first)]


@entry(
    PAIRS,
    Ingredient(
        "during-prefill",
        "pair",
        "A short request arrives, and may leave, during a long prefill.",
        acted=lambda op, row: op.start.of != "" and (effects.began(op, row) or effects.left(op, row)),
        most_per_round=2,
        brings=("long-prompt",),
        overlaps=True,
    ),
)
def _during_prefill(pair: Pair) -> list[Op]:
    second = pair.another({"long-prompt", "context-edge"})
    second = replace(second, name="b", start=Cue("sent", of="a", share=0.1))
    if pair.chaos.cancel or pair.client:
        second = replace(second, leave=pair.draft.rng.choice((None, Cue("sent", of="a", share=0.5))))
    return [pair.first, second]


@entry(
    PAIRS,
    Ingredient(
        CUT_ANSWER,
        "pair",
        "The request is repeated with a limit that falls inside the answer or call that it got, after any reasoning.",
        acted=lambda op, row: op.start.of != "" and effects.reached_limit(op, row),
        weight=3,
        goes_with="multibyte",
    ),
)
def _cut_answer(pair: Pair) -> list[Op]:
    first = pair.first
    if apis.promises_of(first).choices == 1 and not first.expect.invalid:
        first = apis.changed(first, Request(temperature=0))
    return [first, replace(after(first), follows="a", twin="a")]


@entry(
    PAIRS,
    Ingredient(
        "across-adapters",
        "pair",
        "One prompt goes to two of the model and its adapters, together or one after the other.",
        obstacle=lambda baseline: "" if baseline.adapters or baseline.lora_ids else "the model has no adapter",
        acted=lambda op, row: op.name == "b" and effects.began(op, row),
        weight=2,
        overlaps=True,
    ),
)
def _across_adapters(pair: Pair) -> list[Op]:
    rng, baseline = pair.draft.rng, pair.draft.baseline
    if baseline.lora_ids:
        # The server may apply adapters by default, so the bare model is asked for by scales of 0.
        ways = [
            Request(extra={"lora": [{"id": each, "scale": float(each == picked)} for each in baseline.lora_ids]})
            for picked in (None, *baseline.lora_ids)
        ]
    else:
        ways = [Request(model=model) for model in (baseline.model, *baseline.adapters)]
    if len(ways) < 2:  # The request names another model, which has no adapter.
        return pair.misbehave(without(pair.first, "across-adapters"))
    first, second = (apis.changed(pair.first, way) for way in rng.sample(ways, 2))
    return pair.misbehave(first, after(second) if rng.random() < 0.5 else replace(second, name="b"))


@entry(
    PAIRS,
    Ingredient(
        ACROSS_SALTS,
        "pair",
        "A prompt of several cache blocks is sent again under a new `cache_salt`.",
        needs=(salts.FEATURE,),
        acted=lambda op, row: op.twin != "" and effects.finished(op, row),
    ),
)
def _across_salts(pair: Pair) -> list[Op]:
    """The second request gets its salt when the first has ended. See `salts.salt_after`."""
    first, draft = pair.first, pair.draft
    if not draft.baseline.enforces(salts.FEATURE):  # The request goes to another model, or through another API.
        return pair.misbehave(without(first, ACROSS_SALTS))
    wanted = min(salts.prompt_tokens(draft.baseline), draft.sizes.max_prompt_tokens or 2**31)
    lacking = wanted - apis.prompt_tokens(first) // 2  # Our guess of a prompt's tokens is a generous one.
    may_change = draft.workload.kind != "custom" and not (first.expect.invalid or first.sweep)
    if lacking > 0 and may_change and lengthen(draft, lacking):
        first = apis.changed(first, Request(turns=draft.request.turns))
        first = replace(first, expect=replace(first.expect, may_refuse=first.expect.may_refuse or "too-long"))
    # Under a salt of its own, a prefix is shared with no other request, and is owed no hit.
    first = salts.salted(without(first, "shared-prefix"), f"{draft.rng.getrandbits(96):024x}")
    return [first, replace(after(first), follows="a", twin="a")]


def cut_inside(op: Op, before: Exchange, least_limit: int) -> Op:
    """The second request of `cut-answer`, now that the first has shown where its answer lies."""
    choice, tokens = before.reply.first, before.row.tokens // apis.promises_of(op).choices
    answer = choice.calls[-1].arguments if choice.calls else choice.content
    if not answer or not choice.finish or tokens < 3:
        return without(op, CUT_ANSWER)
    back = Random(before.row.key).randint(2, max(2, len(answer) // _CHARS_PER_TOKEN))
    return apis.with_limit(op, max(1, least_limit, tokens - back))
