"""The ingredients that change a request's body or headers."""

import re
from collections.abc import Callable, Sequence
from typing import TypeVar

from msgspec import UNSET
from msgspec.structs import replace

from loadchaos.apis import APIS
from loadchaos.apis.constraints import constrain
from loadchaos.apis.request import Part, Turn, user
from loadchaos.data.baseline import Baseline
from loadchaos.data.profile import Profile
from loadchaos.traffic import schemas, text
from loadchaos.traffic.draft import Draft
from loadchaos.traffic.ingredients import effects
from loadchaos.traffic.ingredients.entry import Applied, Ingredient, entry
from loadchaos.traffic.known import COUNTING_TASK, FORCING_BIAS, image_url
from loadchaos.traffic.marker import marker
from loadchaos.traffic.sizes import context_of, room_of

T = TypeVar("T")

MODIFIERS: dict[str, Applied[Callable[[Draft], bool | None]]] = {}
"""They are applied in the order in which they are written here. One that does not fit the request returns False."""

_PREFIX_TOKENS = 64
_PREFIXES = 3
_SPECIAL_TOKENS = 32
_SEEDS = 2**31
"""Every server takes a seed below this."""
_PICTURES_A_ROUND = 1_000_003
_COMMON_STOPS = (" the", "e ", ". ", " a", "s ", ", ", "d ", " o", "t ", " w", "n ")
"""Each comes early in any English text, so a reply that is given its neighbour's ends in the wrong place."""
_COUNTED_STOPS = "4567"
_MOST_STOPS = 4
"""OpenAI refuses more."""
_NO_OTHER_MODEL = "the model has no adapter, and no workload names another model"


def modify(draft: Draft, name: str) -> None:
    """Applies a modifier, and keeps `draft.modifiers` to those that the request still holds."""
    limit = draft.request.max_tokens
    if MODIFIERS[name].apply(draft) is False:
        return
    if draft.request.max_tokens != limit:
        draft.modifiers = [each for each in draft.modifiers if not MODIFIERS[each].sets_limit]
    draft.modifiers.append(name)


def _may_add_to(turn: Turn) -> bool:
    """A list of parts that the user put together is sent as it is."""
    return turn.text is not None and all(part.original is UNSET for part in turn.parts)


def lengthen(draft: Draft, tokens: int) -> bool:
    if not (turns := draft.request.turns) or not _may_add_to(turns[-1]):
        return False
    notes = text.long_filler(draft.rng, max(1, tokens))
    turns[-1] = turns[-1].with_suffix(f"\nMore notes: {notes}")
    return True


def _forget_prompt(draft: Draft) -> None:
    """The prompt was replaced, and with it went what other ingredients had put there."""
    draft.modifiers = [name for name in draft.modifiers if MODIFIERS[name].family != "prompt"]


def _is_free(draft: Draft) -> bool:
    """Whether the reply is free text, with no format and no tool."""
    return draft.workload.kind == "chat"


def _in_turn(draft: Draft, values: Sequence[T]) -> T:
    """Requests that are close in their round get different values."""
    return values[draft.index % len(values)]


def _own_token(draft: Draft) -> int:
    return _in_turn(draft, list(draft.baseline.forced_words) or [draft.baseline.forced_token])


def unknown_context(baseline: Baseline) -> str:
    return "" if baseline.context else "the context length is unknown; set target.context"


def _prompts_are_capped(profile: Profile, baseline: Baseline, round_s: float) -> str:
    return "the profile caps tokens" if profile.hunt.max_prompt_tokens else ""


def _full_context_is_too_costly(profile: Profile, baseline: Baseline, round_s: float) -> str:
    is_slow = context_of(baseline) * baseline.prefill_s > 3 * round_s
    slow = "a full context takes this server longer than a round" if is_slow else ""
    return _prompts_are_capped(profile, baseline, round_s) or slow


def _cannot_be_ended(profile: Profile, baseline: Baseline, round_s: float) -> str:
    """A request with no limit may have to be cancelled at the end of its round."""
    if not profile.chaos.cancel:
        return "chaos.cancel is 0"
    return "the profile caps tokens" if profile.hunt.max_tokens else ""


@entry(MODIFIERS, Ingredient("long-prompt", "prompt", "The prompt is long.", weight=2, most_per_round=3))
def _long_prompt(draft: Draft) -> bool:
    longest = min(draft.sizes.long_prompt, room_of(draft.baseline) * 3 // 4)
    return lengthen(draft, int(longest * 8 ** -draft.rng.random()))


@entry(
    MODIFIERS,
    Ingredient("shared-prefix", "prompt", "The prompt starts with one of three texts that other requests share."),
)
def _shared_prefix(draft: Draft) -> bool:
    prefix = text.shared_prefix(draft.rng.randrange(_PREFIXES), draft.workload.prefix_tokens or _PREFIX_TOKENS)
    if draft.request.turns:
        draft.request.turns.insert(0, Turn("system", prefix))
    return bool(draft.request.turns)


@entry(
    MODIFIERS,
    Ingredient(
        "multibyte",
        "prompt",
        "The text is Chinese, Russian, Arabic, Hindi or emoji.",
        weight=2,
        least_share=0.4,
        multibyte=True,
    ),
)
def _multibyte(draft: Draft) -> bool:
    """The language was chosen before the request was built. A user's body and a swept prompt do not use it."""
    return draft.workload.kind != "custom" and not draft.notes.isascii()


@entry(MODIFIERS, Ingredient("image", "prompt", "The prompt holds a small image.", needs=("images",)))
def _image(draft: Draft) -> bool:
    if not (turns := draft.request.turns) or not _may_add_to(turns[-1]) or not APIS[draft.api].templated:
        return False
    picture = Part("image", image_url(draft.scope * _PICTURES_A_ROUND + draft.index))
    turns[-1] = replace(turns[-1], content=(*turns[-1].parts, picture))
    return True


@entry(
    MODIFIERS,
    Ingredient(
        "special-characters",
        "output",
        "Choices, enums, keys and stop strings hold newlines, quotes, backslashes and regex syntax.",
        weight=2,
    ),
)
def _special_characters(draft: Draft) -> bool:
    request, special = draft.request, draft.rng.sample(text.SPECIAL, 3)
    field = {special[0]: {"type": "string", "enum": special[1:]}}
    if draft.answers:
        answers = [f"{extra} {answer}" for extra, answer in zip(special, draft.answers, strict=False)]
        answers = [*map(_as_regex, answers)] if draft.variant == "regex" else answers
        request.extra = constrain(draft.variant, draft.baseline.constraint_style, answers)
    elif request.schema:
        request.schema = schemas.record(request.schema["properties"] | field)
    elif request.tools and (properties := request.tools[0].parameters["properties"]):
        # Many models write a call's keys inside tags, where a newline or a quote has no escape.
        field = {"a.b(c)*": field[special[0]]}
        request.tools[0] = replace(request.tools[0], parameters=schemas.record(properties | field))
    elif _is_free(draft) and not draft.baseline.refuses("stop"):
        request.stops = special
    else:
        return False
    if request.max_tokens and not draft.workload.max_tokens:
        request.max_tokens += _SPECIAL_TOKENS
    draft.expect = replace(draft.expect, may_refuse="any")  # OpenAI's strict mode refuses some of these.
    return True


def _as_regex(literal: str) -> str:
    """`re.escape` also escapes blanks, which other regex engines refuse."""
    return re.sub(r"[\\.^$*+?(){}\[\]|]", r"\\\g<0>", literal).replace("\n", r"\n").replace("\t", r"\t")


@entry(MODIFIERS, Ingredient("not-strict", "output", "The tools are offered without `strict`.", needs=("tools",)))
def _not_strict(draft: Draft) -> bool:
    if tools := draft.request.tools:
        draft.request.tools = [replace(tool, strict=False) for tool in tools]
    return bool(tools)


@entry(
    MODIFIERS,
    Ingredient(
        "long-output", "output", "The token limit is high.", acted=effects.finished, sets_limit=True, most_per_round=5
    ),
)
def _long_output(draft: Draft) -> None:
    draft.request.max_tokens = draft.sizes.long_output


@entry(
    MODIFIERS,
    Ingredient(
        "no-limit",
        "output",
        "There is no token limit.",
        sets_limit=True,
        hunt_obstacle=_cannot_be_ended,
        most_per_round=4,
    ),
)
def _no_limit(draft: Draft) -> None:
    draft.request.max_tokens = 0


@entry(
    MODIFIERS,
    Ingredient(
        "cut-short",
        "output",
        "The token limit cuts the reply inside a character, a value or a call.",
        weight=3,
        least_share=0.4,
        goes_with="multibyte",
        cuts_short=True,
        acted=effects.reached_limit,
        sets_limit=True,
    ),
)
def _cut_short(draft: Draft) -> None:
    rng, baseline = draft.rng, draft.baseline
    # The budget is two to four times the reasoning that the baseline saw. `cut-answer` measures it for each request.
    reasoning = rng.randint(baseline.reasoning_tokens // 4, baseline.reasoning_tokens // 2)
    opening = baseline.call_tokens if draft.request.tools and rng.random() < 0.75 else 0
    draft.request.max_tokens = reasoning + opening + rng.randint(2, 24 + baseline.call_tokens - opening)


def _low_limits_are_refused(baseline: Baseline) -> str:
    least = baseline.dialect.least_limit
    return f"the server refuses a token limit under {least}" if least else ""


@entry(
    MODIFIERS,
    Ingredient(
        "one-token",
        "output",
        "The token limit is 1.",
        obstacle=_low_limits_are_refused,
        acted=effects.finished,
        sets_limit=True,
        cuts_short=True,
    ),
)
def _one_token(draft: Draft) -> None:
    draft.request.max_tokens = 1


@entry(
    MODIFIERS,
    Ingredient(
        "reasoning-end",
        "output",
        "The token limit falls inside the reasoning.",
        needs=("reasoning",),
        acted=effects.reached_limit,
        sets_limit=True,
        cuts_short=True,
    ),
)
def _reasoning_end(draft: Draft) -> None:
    draft.request.max_tokens = draft.rng.randint(1, draft.baseline.reasoning_tokens // 2 + 8)


@entry(
    MODIFIERS,
    Ingredient(
        "ignore-eos",
        "output",
        "The reply runs to its limit.",
        needs=("ignore_eos",),
        acted=effects.reached_limit,
        weight=2,
    ),
)
def _ignore_eos(draft: Draft) -> None:
    draft.request.ignore_eos = True


@entry(MODIFIERS, Ingredient("logprobs", "sampling", "Logprobs are asked for.", needs=("logprobs",)))
def _logprobs(draft: Draft) -> None:
    draft.request.logprobs = draft.rng.randint(0, 3)
    if draft.request.tools:
        # Some servers take each alone, and refuse logprobs in a stream that offers tools.
        draft.expect = replace(draft.expect, may_refuse="any")


@entry(
    MODIFIERS, Ingredient("penalties", "sampling", "Presence and frequency penalties are set.", needs=("penalties",))
)
def _penalties(draft: Draft) -> None:
    draft.request.penalty = 0.5


@entry(
    MODIFIERS,
    Ingredient(
        "seed",
        "sampling",
        "The sampling seed is set.",
        obstacle=lambda baseline: baseline.dialect.fixed.get("seed", ""),
    ),
)
def _seed(draft: Draft) -> None:
    draft.request.seed = draft.rng.randrange(_SEEDS)


@entry(MODIFIERS, Ingredient("n", "sampling", "Two choices are asked for.", needs=("n",)))
def _n(draft: Draft) -> None:
    draft.request.choices = 2


@entry(
    MODIFIERS,
    Ingredient(
        "logit-bias",
        "sampling",
        "A token of its own is forced in free text, and banned elsewhere.",
        needs=("logit_bias",),
    ),
)
def _logit_bias(draft: Draft) -> None:
    request, token = draft.request, str(_own_token(draft))
    if _is_free(draft):
        # The reply stays short, because some servers end a stream after 30 equal tokens.
        request.logit_bias = {token: FORCING_BIAS}
        request.max_tokens = min(request.max_tokens or 24, draft.rng.randint(8, 24))
    else:
        request.logit_bias = {token: -FORCING_BIAS}


@entry(
    MODIFIERS,
    Ingredient(
        "stop-string",
        "output",
        "One stop string is sure to come, and another would cut a neighbour's reply.",
        needs=("stop",),
        acted=effects.ended_before_limit,
    ),
)
def _stop_string(draft: Draft) -> None:
    request, word = draft.request, draft.baseline.forced_words.get(_own_token(draft))
    if not _is_free(draft):
        sure = "QX-"  # A constrained reply holds a marker.
    elif request.logit_bias and word:
        sure = word * 2
    elif not request.logit_bias and draft.rng.random() < 0.5:
        request.turns, sure = [user(f"Ticket {draft.marker}. {COUNTING_TASK}")], _in_turn(draft, _COUNTED_STOPS)
        known = draft.baseline.answer_stop
        if known:
            request.turns, sure, request.temperature = [user(known.prompt)], known.stop, 0
        _forget_prompt(draft)
    else:
        sure = _in_turn(draft, _COMMON_STOPS)
    # No other request has the end of the next one's marker for a stop, and only that one's reply holds it.
    own = "-" + marker(draft.scope, draft.index + 1).rpartition("-")[2]
    request.stops = [sure, *(request.stops or []), own][:_MOST_STOPS]


@entry(
    MODIFIERS,
    Ingredient(
        "stop-token",
        "output",
        "A stop token is set: the profile's, or one that is forced.",
        needs=("stop_token_ids",),
        acted=effects.ended_before_limit,
    ),
)
def _stop_token(draft: Draft) -> None:
    draft.request.stop_token_ids = draft.stop_token_ids or [_own_token(draft)]
    if not draft.stop_token_ids:
        draft.request.logit_bias = {str(_own_token(draft)): FORCING_BIAS}


@entry(
    MODIFIERS,
    Ingredient(
        "other-model",
        "routing",
        "The request names an adapter of the model, or another model that the profile names.",
        obstacle=lambda baseline: "" if baseline.adapters or baseline.others else _NO_OTHER_MODEL,
    ),
)
def _other_model(draft: Draft) -> bool:
    """The model was chosen before the request was built, because the request is planned by that model's baseline."""
    return draft.request.model is not None and not draft.workload.model


@entry(MODIFIERS, Ingredient("same-id", "routing", "Other requests have the same `X-Request-Id`."))
def _same_id(draft: Draft) -> None:
    draft.headers["X-Request-Id"] = f"loadchaos-{draft.scope}-{draft.rng.randrange(2)}"
    draft.expect = replace(draft.expect, may_refuse="any")  # A server may insist on unique ids.


@entry(
    MODIFIERS,
    Ingredient(
        "context-edge",
        "prompt",
        "The prompt and its token limit end within a few tokens of the context's end, on either side.",
        obstacle=unknown_context,
        hunt_obstacle=_full_context_is_too_costly,
        acted=effects.finished,
        weight=2,
        most_per_round=4,
        cuts_short=True,
        fills_context=True,
    ),
)
def _context_edge(draft: Draft) -> bool:
    request, rng, measured = draft.request, draft.rng, draft.baseline.prompt_tokens.get("chat")
    # Some servers refuse a prompt and a limit that pass the context together, and others cut the reply there.
    limit = max(rng.choice((1, 2, 4, 8, 12)), draft.baseline.dialect.least_limit)
    prompt = context_of(draft.baseline) - limit + rng.choice((-4, -2, -1, -1, 0, 0, 1, 2))
    if measured and APIS[draft.api].templated and draft.workload.kind in ("chat", "structured"):
        # The baseline's own prompt has a known length, template included, and each further word is one token.
        request.turns = [user(f"{COUNTING_TASK} {text.one_word(max(1, prompt - measured))}")]
        _forget_prompt(draft)
    # With no such measure, the guess is generous, and the prompt ends short of the limit.
    elif not lengthen(draft, prompt - draft.prompt_tokens() + rng.randint(0, 32)):
        return False
    request.max_tokens = limit
    draft.overruns_context = True
    draft.allow_too_long()
    return True


@entry(
    MODIFIERS,
    Ingredient(
        "overlong",
        "invalid",
        "The prompt is longer than the context.",
        obstacle=unknown_context,
        hunt_obstacle=_prompts_are_capped,
        most_per_round=8,
        fills_context=True,
        acted=effects.answered,
    ),
)
def _overlong(draft: Draft) -> bool:
    return lengthen(draft, context_of(draft.baseline) + 64)


@entry(MODIFIERS, Ingredient("broken-schema", "invalid", "The JSON schema is invalid.", acted=effects.answered))
def _broken_schema(draft: Draft) -> None:
    broken = draft.rng.choice(({"type": "nonsense"}, {"$ref": "#/$defs/missing"}, {"type": "string", "pattern": "(["}))
    draft.request.json, draft.request.schema = "json_schema", schemas.record({"code": broken})


@entry(
    MODIFIERS,
    Ingredient("bad-values", "invalid", "A field is out of range, empty or of the wrong type.", acted=effects.answered),
)
def _bad_values(draft: Draft) -> None:
    bad = ("temperature", -1), ("top_p", 7), ("choices", 0), ("turns", list[Turn]()), ("temperature", "warm")
    setattr(draft.request, *draft.rng.choice(bad))
