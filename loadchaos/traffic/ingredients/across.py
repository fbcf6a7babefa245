"""The ingredients that involve the other APIs: a request moved to one, repeated through one, or chained on one."""

from msgspec.structs import replace

from loadchaos import apis
from loadchaos.apis.request import Request, user
from loadchaos.data.baseline import Baseline
from loadchaos.data.op import Api, Op
from loadchaos.data.profile import Profile
from loadchaos.traffic import per_api, text
from loadchaos.traffic.ingredients import effects
from loadchaos.traffic.ingredients.conditions import with_streaming_tag
from loadchaos.traffic.ingredients.entry import Ingredient, entry
from loadchaos.traffic.ingredients.modifiers import MODIFIERS
from loadchaos.traffic.ingredients.pairs import PAIRS, Pair, after, without
from loadchaos.traffic.sizes import room_of

MOVES: tuple[Api, ...] = tuple(api for api in apis.CONVERSING if api != apis.DEFAULT)
"""Each is also the name of the ingredient that moves a request to it."""
ACROSS_APIS, CHAIN = "across-apis", "chain"
_LINKS, _LINK_TOKENS = "abc", (16, 32)
_MOST_CHAIN_WORDS = 400
"""Chains start with prompts of any length up to this, so that another chain's history has another count of tokens."""


def _add_move(api: Api) -> None:
    description = f"The request goes through the {apis.APIS[api].title} API."
    ingredient = Ingredient(api, "routing", description, needs=(api,), weight=3, least_share=0.3)
    # The API is chosen before the request is built, because the request is planned by what that API takes.
    entry(MODIFIERS, ingredient)(lambda draft: draft.api == api)


for _api in MOVES:
    _add_move(_api)


@entry(
    PAIRS,
    Ingredient(
        ACROSS_APIS,
        "pair",
        "The request is repeated through another API, and the replies are compared.",
        obstacle=lambda baseline: "" if len(per_api.conversing(baseline)) > 1 else "it takes two APIs with a chat",
        acted=lambda op, row: op.twin != "" and effects.finished(op, row),
        weight=3,
    ),
)
def _across_apis(pair: Pair) -> list[Op]:
    first, others = pair.first, pair.elsewhere()
    if not others or first.expect.invalid:
        return pair.misbehave(without(first, ACROSS_APIS))
    first, second = (apis.changed(op, Request(temperature=0)) for op in (first, pair.draft.rng.choice(others)))
    return [first, replace(after(second), twin="a")]


def _would_look_like_a_leak(profile: Profile, baseline: Baseline, round_s: float) -> str:
    return "servers never evict a stored reply, which a night would take for a leak" * (profile.mode == "nightly")


@entry(
    PAIRS,
    Ingredient(
        CHAIN,
        "pair",
        "Three requests each continue the stored reply to the one before, by `previous_response_id`.",
        needs=("chains",),
        hunt_obstacle=_would_look_like_a_leak,
        acted=lambda op, row: op.continues != "" and effects.finished(op, row),
        weight=3,
        most_per_round=40,
        requests=len(_LINKS),
    ),
)
def _chain(pair: Pair) -> list[Op]:
    draft, rng, ops = pair.draft, pair.draft.rng, list[Op]()
    most = min(_MOST_CHAIN_WORDS, room_of(draft.baseline) // 4, draft.sizes.max_prompt_tokens or _MOST_CHAIN_WORDS)
    for earlier, name in zip(["", *_LINKS], _LINKS, strict=False):
        task = "Go on." if earlier else f"Notes: {text.filler(rng, rng.randint(1, most))}\nTell a story."
        limit = rng.randint(*_LINK_TOKENS) + draft.baseline.reasoning_tokens
        request = Request(
            turns=[user(f"Ticket {draft.marker}. {task}")],
            model=draft.request.model,
            max_tokens=min(limit, draft.sizes.max_tokens or limit),
            streamed=draft.request.streamed,
            stored=name != _LINKS[-1],
        )
        op = apis.with_extra(apis.encode(request, apis.STATEFUL), pair.extra)
        op = replace(op, name=name, continues=earlier, headers=draft.workload.headers, workload=pair.first.workload)
        ops.append(with_streaming_tag(replace(op, tags=(apis.STATEFUL, CHAIN))))
    # A reply that its client left need not be stored, so only the last link may be cancelled.
    return [*ops[:-1], *pair.misbehave(ops[-1])]
