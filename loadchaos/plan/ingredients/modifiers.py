"""The ingredients that change a request's body or headers."""

from collections.abc import Callable

from msgspec.structs import replace

from loadchaos.apis.request import Turn, user
from loadchaos.data.baseline import Baseline
from loadchaos.data.profile import Profile
from loadchaos.plan import schemas, text
from loadchaos.plan.draft import Draft
from loadchaos.plan.ingredients import effects
from loadchaos.plan.ingredients.entry import Applied, Ingredient, entry
from loadchaos.plan.known import COUNTING_TASK, FORCING_BIAS, image_url
from loadchaos.plan.sizes import context_of

MODIFIERS: dict[str, Applied[Callable[[Draft], bool | None]]] = {}
"""They are applied in the order in which they are written here. One that does not fit the request returns False."""

_PREFIXES = 3


def modify(draft: Draft, name: str) -> None:
    """Applies a modifier, and keeps `draft.modifiers` to those that the request still holds."""
    limit = draft.request.max_tokens
    if MODIFIERS[name].apply(draft) is False:
        return
    if draft.request.max_tokens != limit:
        draft.modifiers = [each for each in draft.modifiers if not MODIFIERS[each].sets_limit]
    draft.modifiers.append(name)


def _lengthen(draft: Draft, tokens: int) -> bool:
    if not (turns := draft.request.turns) or turns[-1].text is None:
        return False
    notes = text.filler(draft.rng, max(1, tokens))
    turns[-1] = replace(turns[-1], text=f"{turns[-1].text}\nMore notes: {notes}")
    return True


def _is_free(draft: Draft) -> bool:
    """Whether the reply is free text, with no format and no tool."""
    return draft.workload.kind == "chat"


def _unknown_context(baseline: Baseline) -> str:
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
    return _lengthen(draft, int(draft.sizes.long_prompt * 8 ** -draft.rng.random()))


@entry(
    MODIFIERS,
    Ingredient(
        "context-edge",
        "prompt",
        "The prompt nearly fills the context, and the reply runs into its end.",
        obstacle=_unknown_context,
        hunt_obstacle=_full_context_is_too_costly,
        acted=effects.finished,
        most_per_round=1,
        cuts_short=True,
    ),
)
def _context_edge(draft: Draft) -> bool:
    # The guess is generous, so the prompt ends a little short of the limit.
    if not _lengthen(draft, context_of(draft.baseline) - draft.prompt_tokens() + draft.rng.randint(-16, 32)):
        return False
    draft.overruns_context, draft.expect = True, replace(draft.expect, may_refuse="too-long")
    return True


@entry(
    MODIFIERS,
    Ingredient("shared-prefix", "prompt", "The prompt starts with one of three texts that other requests share."),
)
def _shared_prefix(draft: Draft) -> bool:
    prefix = text.shared_prefix(draft.rng.randrange(_PREFIXES), draft.workload.prefix_tokens)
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
    if not (turns := draft.request.turns) or turns[-1].text is None or draft.api != "chat":
        return False
    turns[-1] = replace(turns[-1], image=image_url(draft.rng.randrange(256)))
    return True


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
        weight=2,
        least_share=0.4,
        cuts_short=True,
        acted=effects.reached_limit,
        sets_limit=True,
        goes_with=("multibyte", "tool-required"),
    ),
)
def _cut_short(draft: Draft) -> None:
    draft.request.max_tokens = draft.rng.randint(2, draft.baseline.call_tokens + 24)


@entry(
    MODIFIERS,
    Ingredient(
        "one-token", "output", "The token limit is 1.", acted=effects.finished, sets_limit=True, cuts_short=True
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


@entry(
    MODIFIERS, Ingredient("penalties", "sampling", "Presence and frequency penalties are set.", needs=("penalties",))
)
def _penalties(draft: Draft) -> None:
    draft.request.penalty = 0.5


@entry(MODIFIERS, Ingredient("seed", "sampling", "The sampling seed is set."))
def _seed(draft: Draft) -> None:
    draft.request.seed = draft.rng.randrange(1000)


@entry(MODIFIERS, Ingredient("n", "sampling", "Two choices are asked for.", needs=("n",)))
def _n(draft: Draft) -> None:
    draft.request.choices = 2


@entry(
    MODIFIERS,
    Ingredient(
        "logit-bias", "sampling", "One token is forced in free text, and banned elsewhere.", needs=("logit_bias",)
    ),
)
def _logit_bias(draft: Draft) -> None:
    request, token = draft.request, str(draft.baseline.forced_token)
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
        "A stop string is set that is sure to come.",
        needs=("stop",),
        acted=effects.ended_before_limit,
    ),
)
def _stop_string(draft: Draft) -> None:
    request = draft.request
    if _is_free(draft) and not request.logit_bias and draft.rng.random() < 0.5:
        request.turns, request.stops = [user(f"Ticket {draft.marker}. {COUNTING_TASK}")], ["4"]
        draft.modifiers = [name for name in draft.modifiers if MODIFIERS[name].family != "prompt"]
    else:
        # The marker is certain to come in a constrained reply, and a blank or a letter in a free one.
        request.stops = [draft.rng.choice((" the", "e ", ". ")) if _is_free(draft) else "QX-"]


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
    draft.request.stop_token_ids = draft.stop_token_ids or [draft.baseline.forced_token]
    if not draft.stop_token_ids:
        draft.request.logit_bias = {str(draft.baseline.forced_token): FORCING_BIAS}


@entry(
    MODIFIERS,
    Ingredient(
        "other-model",
        "routing",
        "The request names any of the served models.",
        obstacle=lambda baseline: "only one model is served" if len(baseline.models) < 2 else "",
    ),
)
def _other_model(draft: Draft) -> None:
    draft.request.model = draft.rng.choice(draft.baseline.models or [draft.baseline.model])


@entry(MODIFIERS, Ingredient("same-id", "routing", "Other requests have the same `X-Request-Id`."))
def _same_id(draft: Draft) -> None:
    draft.headers["X-Request-Id"] = f"loadchaos-{draft.scope}-{draft.rng.randrange(2)}"
    draft.expect = replace(draft.expect, may_refuse="any")  # A server may insist on unique ids.


@entry(
    MODIFIERS,
    Ingredient(
        "overlong",
        "invalid",
        "The prompt is longer than the context.",
        obstacle=_unknown_context,
        hunt_obstacle=_prompts_are_capped,
        acted=effects.answered,
    ),
)
def _overlong(draft: Draft) -> bool:
    return _lengthen(draft, context_of(draft.baseline) + 64)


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
