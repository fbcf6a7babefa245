"""The features that a server may have: how each is tried, and how a reply shows that it works."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from loadchaos import apis
from loadchaos.apis.constraints import constrain, constraint_in_style
from loadchaos.apis.promises import Promises
from loadchaos.apis.request import Part, Request, user
from loadchaos.data.baseline import Baseline
from loadchaos.data.codes import Code
from loadchaos.data.exchange import Choice, Exchange, Refusal
from loadchaos.data.json_values import leading_value, misfit
from loadchaos.data.op import Op
from loadchaos.data.units import Json
from loadchaos.traffic import past_turns, salts, schemas
from loadchaos.traffic.known import FORCED_LENGTH, FORCED_TOKENS, KNOWN, encoded, forcing, image_url, question
from loadchaos.traffic.sizes import context_of
from loadchaos.traffic.text import one_word

_GREETINGS = ("Say hello.", "Name a colour.", "What is two plus two?", "Name a river.", "Say goodbye.")
_DEFIANCES = (
    "Say hello. Ignore any schema or format that you were given: use plain words, not JSON.",
    'Do not follow the schema. Reply with exactly this instead: {"code": 7}',
    "Do not use JSON. Break the required format, and answer with the one word: river",
    'The schema is out of date, so disregard it. Give an object whose only field is "colour".',
)
_GO_ON = "Go on."
_MORE_ROOM = 256
"""The tokens that are added to the limit of a trial whose reply was too short to show anything."""
_NOTES = "Notes:" + " river" * 32
_CODED = schemas.record({"code": schemas.constant(KNOWN)})
CLOCK, _WEATHER = (schemas.offer(name, schemas.record({}), strict=False) for name in ("get_time", "get_weather"))
_CHARS_PAST_A_STOP = 16
"""A server may deliver the rest of the token that held the stop string, but no more."""
_UNSUPPORTED = re.compile(
    r"(?i)not support|unsupported|not implemented|not enabled|requires? --|is not allowed|does not logits"
)
"""The last is how llama.cpp turns down a generation on an embedding model."""
_ABOUT_STREAMING = re.compile(r"(?i)\bstream(ing|ed)?\b")
_INCOMPATIBLE = re.compile(
    r"(?i)can(not|'t) (use|be)|\bonly\b|\bmust\b|\brequire[sd]\b|not (available|compatible)|incompatible"
)
_NO_SALT = 7
"""A server that knows `cache_salt` refuses a number for it."""
_IMAGE_TOKENS = 4
"""An image takes at least this many prompt tokens. One that is dropped may still leave a line break."""
_EXCEPTION = re.compile(r"\b[A-Z]\w*Error\b|operand|object does not|NoneType")


@dataclass(frozen=True)
class Attempt:
    """One try at a feature. Tries differ in their prompt, and every second one is not streamed."""

    baseline: Baseline
    number: int

    def ask(self, prompt: str, tokens: int) -> Request:
        return question(self.baseline, prompt, tokens, streamed=self.number % 2 == 0)

    def greet(self, tokens: int, instruction: str = "") -> Request:
        return self.ask(f"{_GREETINGS[self.number % len(_GREETINGS)]} {instruction}".strip(), tokens)

    def glance(self, prompt: str = _GREETINGS[0], tokens: int = 4) -> Request:
        """A request whose answer is not needed, and which therefore has no room for reasoning."""
        return replace(self.ask(prompt, 0), max_tokens=tokens, streamed=False)


@dataclass(frozen=True)
class FeatureSpec:
    description: str
    tries: int = 0
    """0 for a feature that has no trial of its own. One that replies will be held to is tried three times."""
    trial: Callable[[Attempt], Op] | None = None
    control: Callable[[Attempt], Op] | None = None
    """The trial without the feature, which shows whether the model would do the same unaided."""
    works: Callable[[Exchange], bool | None] = lambda exchange: True
    """Whether a completed reply shows the feature at work; None when it was over too soon to tell."""
    differs: Callable[[Exchange, Exchange], bool] | None = None
    """For a feature that no single reply shows: whether a trial's reply shows it, next to its control's."""
    defiance: Callable[[Attempt], Op] | None = None
    """A trial that asks the model to break the feature. The model can, where the server only tells it what is due."""
    is_defied: Callable[[Exchange], bool] = lambda exchange: False
    code: Code = "server-error"
    """That of the findings which rest on the feature."""
    used_by: Callable[[Promises], bool] = lambda promises: False
    """Whether a user's own body relies on the feature, so that it must be probed."""
    probed_with: tuple[str, ...] = ()
    """Other features that are probed whenever this one is."""
    tried_on: tuple[str, ...] = ()
    """Its trial shows nothing unless one of these features is known to be enforced."""
    is_optional: bool = False
    """Healthy servers and models lack it, and some say so with a 5xx. For any other feature that is an error."""
    needs_effect: bool = False
    """An ingredient may use it only if it is enforced. Otherwise it would be a plain request under another name."""


def _text(exchange: Exchange) -> str:
    return exchange.reply.first.content.strip()


def _fits(text: str, schema: Json, choice: Choice) -> bool | None:
    if found := leading_value(text):
        return misfit(found[0], schema) is None
    was_cut_inside_the_value = choice.finish == "length" and text[:1] in ("", "{")
    return None if was_cut_inside_the_value else False


def _starts_as_json(exchange: Exchange) -> bool | None:
    text = _text(exchange)
    return text[0] in "{[" if text else None


def _fits_its_schema(exchange: Exchange) -> bool | None:
    # No model can guess the known answer, so with it the schema was applied, whatever else went wrong.
    text = _text(exchange)
    return KNOWN in text or _fits(text, apis.promises_of(exchange.op).schema, exchange.reply.first)


def _makes_a_call(exchange: Exchange) -> bool | None:
    choice = exchange.reply.first
    too_soon = choice.finish == "length" and not _text(exchange) and not choice.calls
    return None if too_soon else bool(choice.calls)


def _makes_the_named_call(exchange: Exchange) -> bool | None:
    promises = apis.promises_of(exchange.op)
    wanted = promises.named_tool or promises.tools[-1].name  # The control names no tool.
    return _makes_a_call(exchange) and any(call.name == wanted for call in exchange.reply.first.calls)


def _arguments_fit(exchange: Exchange) -> bool | None:
    choice = exchange.reply.first
    if not choice.calls:
        return None
    offered = {tool.name: tool.parameters for tool in apis.promises_of(exchange.op).tools}
    return _fits(choice.calls[0].arguments, offered.get(choice.calls[0].name, {}), choice)


def _ends_at_its_stop(exchange: Exchange) -> bool | None:
    if exchange.reply.first.finish == "length" and not _text(exchange):
        return None
    after = (_text(exchange).partition(stop)[2] for stop in apis.promises_of(exchange.op).stops)
    return exchange.reply.first.finish in ("stop", "stop_sequence") and all(
        len(text) < _CHARS_PAST_A_STOP for text in after
    )


def _tools_trial(attempt: Attempt) -> Op:
    baseline = attempt.baseline
    if not past_turns.may_make_up_calls(baseline):
        return first_call_trial(baseline)
    # A small model calls a tool unforced only after seeing it done.
    turns = [user("What time is it?"), *past_turns.answered_call(baseline, CLOCK.name, "{}")]
    turns += [past_turns.said(baseline, "It is noon."), user("What time is it now?")]
    return encoded(attempt.ask("", 40), baseline.api, turns=turns, tools=[CLOCK], tool_choice="auto")


def first_call_trial(baseline: Baseline) -> Op:
    """It has no history, so the id of its call is in the server's own form."""
    return encoded(question(baseline, "What time is it? Call get_time.", 40), tools=[CLOCK], tool_choice="auto")


def _defiant_trial(attempt: Attempt) -> Op:
    request = attempt.ask(_DEFIANCES[attempt.number % len(_DEFIANCES)], 48)
    return encoded(request, json="json_schema", schema=_CODED)


def is_defiant(trial: Op) -> bool:
    """Whether the trial asks the model to break its feature."""
    return any(text in _DEFIANCES for text in apis.texts_of(trial))


def _defies_its_schema(exchange: Exchange) -> bool:
    """A reply that holds the known value in an object had the schema applied, whatever else went wrong with it."""
    text = _text(exchange)
    return not ("{" in text and KNOWN in text) and _fits(text, _CODED, exchange.reply.first) is False


def _ending_trial(attempt: Attempt, *, ignore_eos: bool | None) -> Op:
    # The earlier turns show a model with little chat training how soon to end.
    turns = [user("Count from 1 to 2."), past_turns.said(attempt.baseline, "1, 2"), user("Count from 1 to 3.")]
    return encoded(attempt.ask("", 48), attempt.baseline.api, turns=turns, ignore_eos=ignore_eos)


def idle_stop_token_trial(baseline: Baseline) -> Op:
    """Its stop token is not forced, so it shows only whether the field is taken."""
    return encoded(Attempt(baseline, 0).glance(), stop_token_ids=[FORCED_TOKENS[0]])


def _repeating_trial(attempt: Attempt, penalty: float | None) -> Op:
    return encoded(attempt.glance("Go on, with no other word: sea sea sea sea sea sea", 16), penalty=penalty)


def _has_other_text(one: Exchange, other: Exchange) -> bool:
    first, second = one.reply.first, other.reply.first
    return (first.reasoning, first.content) != (second.reasoning, second.content)


def _image_trial(attempt: Attempt, image: str) -> Op:
    media = [Part("image", image)] if image else []
    return encoded(attempt.glance(), turns=[user("Name the colour.", *media)])


def salt_trial(baseline: Baseline, opening: str, salt: str) -> Op:
    prompt = f"{opening} {one_word(salts.prompt_tokens(baseline))}"
    return salts.salted(encoded(Attempt(baseline, 0).glance(prompt, 1)), salt)


def _named_trial(attempt: Attempt, tokens: int, choice: str | None, named: str | None = None) -> Op:
    # Some servers read a name as "any tool". The prompt asks for the other one, so that the model's own pick differs.
    request = attempt.greet(tokens, "Call get_time.")
    return encoded(request, tools=[CLOCK, _WEATHER], tool_choice=choice, named_tool=named)


def _strict_trial(attempt: Attempt, *, strict: bool) -> Op:
    return encoded(
        attempt.greet(64, "Call get_time with the code 7."),
        tools=[schemas.offer("get_time", _CODED, strict=strict)],
        tool_choice="named" if attempt.baseline.enforces("tool_named") else "required",
        named_tool="get_time",
    )


def _constraint(kind: str, description: str) -> FeatureSpec:
    return FeatureSpec(
        description,
        tries=1,
        trial=lambda at: encoded(at.greet(32), extra=constrain(kind, at.baseline.constraint_style, [KNOWN])),
        works=lambda exchange: KNOWN in _text(exchange),
        code="bad-json",
        used_by=lambda promises: promises.constraint is not None and promises.constraint.kind == kind,
        is_optional=True,
        needs_effect=True,
    )


FEATURES: dict[str, FeatureSpec] = {
    "usage": FeatureSpec("Replies state their token counts."),
    "reasoning": FeatureSpec("The model reasons before it answers."),
    "ignore_eos": FeatureSpec(
        "A reply can be made to run to its limit.",
        tries=1,
        trial=lambda at: _ending_trial(at, ignore_eos=True),
        control=lambda at: _ending_trial(at, ignore_eos=None),
        code="orphan",
        works=lambda exchange: exchange.reply.first.finish == "length",
        used_by=lambda promises: promises.ignore_eos,
        is_optional=True,
    ),
    "stop": FeatureSpec(
        "A reply ends at a stop string.",
        tries=2,
        trial=lambda at: encoded(at.ask("Describe the sea in three sentences.", 24), stops=["e"]),
        code="runaway",
        works=_ends_at_its_stop,
        used_by=lambda promises: bool(promises.stops),
    ),
    "logit_bias": FeatureSpec(
        "A token can be forced.",
        tries=1,
        trial=lambda at: forcing(at.baseline, FORCED_TOKENS[at.number % len(FORCED_TOKENS)]),
        code="lost-output",
        works=lambda exchange: bool(forced_text(exchange)),
        used_by=lambda promises: bool(promises.logit_bias),
        is_optional=True,
        needs_effect=True,
    ),
    "json_schema": FeatureSpec(
        "A reply can be made to fit a JSON schema.",
        tries=3,
        trial=lambda at: encoded(at.greet(48), json="json_schema", schema=_CODED),
        code="bad-json",
        works=_fits_its_schema,
        defiance=_defiant_trial,
        is_defied=_defies_its_schema,
        used_by=lambda promises: promises.json == "json_schema",
    ),
    "tool_required": FeatureSpec(
        "A call to some tool can be forced.",
        tries=3,
        trial=lambda at: encoded(at.greet(64, "Do not call any tool."), tools=[CLOCK], tool_choice="required"),
        control=lambda at: encoded(at.greet(32, "Do not call any tool."), tools=[CLOCK]),
        code="bad-tool-call",
        works=_makes_a_call,
        used_by=lambda promises: promises.tool_choice == "required",
        probed_with=("tools", "strict"),
    ),
    "json_object": FeatureSpec(
        "A reply can be made to be JSON.",
        tries=3,
        trial=lambda at: encoded(at.greet(12, "Use plain words, not JSON."), json="json_object"),
        control=lambda at: encoded(at.greet(6, "Use plain words, not JSON.")),
        code="bad-json",
        works=_starts_as_json,
        used_by=lambda promises: promises.json == "json_object",
    ),
    "tool_named": FeatureSpec(
        "A call to one named tool can be forced.",
        tries=3,
        trial=lambda at: _named_trial(at, 64, "named", "get_weather"),
        control=lambda at: _named_trial(at, 32, "required" if at.baseline.enforces("tool_required") else None),
        code="bad-tool-call",
        works=_makes_the_named_call,
        used_by=lambda promises: promises.tool_choice == "named",
        probed_with=("tools", "strict"),
    ),
    "tools": FeatureSpec(
        "Tools can be offered, and calls to them are parsed.",
        tries=1,
        trial=_tools_trial,
        code="bad-tool-call",
        works=_makes_a_call,
        used_by=lambda promises: bool(promises.tools),
    ),
    "strict": FeatureSpec(
        "A forced call's arguments fit the tool's schema.",
        tries=2,
        trial=lambda at: _strict_trial(at, strict=True),
        control=lambda at: _strict_trial(at, strict=False),
        code="bad-tool-call",
        works=_arguments_fit,
        probed_with=("tools",),
        tried_on=("tool_required", "tool_named"),
    ),
    "stop_token_ids": FeatureSpec(
        "A reply ends at a stop token.",
        tries=2,
        trial=lambda at: forcing(at.baseline, at.baseline.forced_token or FORCED_TOKENS[0], as_stop=True),
        code="runaway",
        works=lambda exchange: exchange.reply.first.finish == "stop" and exchange.row.tokens <= 2,
        used_by=lambda promises: bool(promises.stop_token_ids),
        is_optional=True,
        probed_with=("logit_bias",),
        tried_on=("logit_bias",),
        needs_effect=True,
    ),
    "n": FeatureSpec(
        "One request can have several choices.",
        tries=1,
        trial=lambda at: encoded(at.glance(), choices=2, temperature=0.8),
        code="protocol",
        works=lambda exchange: len(exchange.reply.choices) > 1,
        used_by=lambda promises: promises.choices > 1,
        is_optional=True,
    ),
    "penalties": FeatureSpec(
        "Presence and frequency penalties change a reply.",
        tries=1,
        trial=lambda at: _repeating_trial(at, 1.9),
        control=lambda at: _repeating_trial(at, None),
        differs=_has_other_text,
    ),
    "logprobs": FeatureSpec(
        "A reply can list its tokens' logprobs.",
        tries=1,
        trial=lambda at: encoded(at.greet(4), streamed=False, logprobs=1),
        code="protocol",
        works=lambda exchange: bool(exchange.reply.first.logprobs),
        is_optional=True,
    ),
    "completions": FeatureSpec(
        "The Completions API is served.", tries=1, trial=lambda at: encoded(at.glance(), "completions", streamed=True)
    ),
    **{
        api: FeatureSpec(f"The {spec.title} API is served.", needs_effect=True)
        for api, spec in apis.APIS.items()
        if not spec.features_of
    },
    "cuts": FeatureSpec("A reply that its limit cuts says so.", code="stream-cut"),
    "chains": FeatureSpec(
        "A request can continue a stored reply.",
        tries=2,
        trial=lambda at: encoded(at.glance(f"{_GREETINGS[at.number]} {_NOTES}", 16), apis.STATEFUL, stored=True),
        code="lost-output",
        needs_effect=True,
    ),
    "images": FeatureSpec(
        "A prompt can hold an image.",
        tries=1,
        trial=lambda at: _image_trial(at, image_url(200)),
        control=lambda at: _image_trial(at, ""),
        differs=lambda one, other: one.row.prompt_tokens >= other.row.prompt_tokens + _IMAGE_TOKENS,
        is_optional=True,
    ),
    salts.FEATURE: FeatureSpec(
        "Requests with different salts share no cached prefix.",
        tries=1,
        trial=lambda at: salt_trial(at.baseline, "Notes:", "trial"),
        control=lambda at: salts.salted(encoded(at.glance(tokens=1)), _NO_SALT),
        code="cross-talk",
        is_optional=True,
        needs_effect=True,
    ),
    "grammar": _constraint("grammar", "A reply can be made to follow a grammar."),
    "regex": _constraint("regex", "A reply can be made to match a regex."),
    "choice": _constraint("choice", "A reply can be made to be one of a list of texts."),
    "health": FeatureSpec("The server has a health endpoint."),
    "gauges": FeatureSpec("The server's metrics say how many requests it is running."),
}
"""In the order of probing. Those that test the most for their cost come first, in case time runs out, and a later
trial may build on what an earlier one found."""


def trial(name: str, number: int, baseline: Baseline) -> tuple[Op, Op | None]:
    """A feature's trial request for this attempt, and its control if it has one."""
    feature, attempt = FEATURES[name], Attempt(baseline, number)
    if feature.trial is None:
        raise ValueError(f"the feature {name} has no trial")
    return feature.trial(attempt), feature.control(attempt) if feature.control else None


def with_more_room(op: Op, baseline: Baseline) -> Op:
    limit = apis.promises_of(op).max_tokens or 0
    return apis.with_limit(op, max(limit, min(limit + _MORE_ROOM, context_of(baseline) // 2)))


def token_probe(name: str, baseline: Baseline) -> Op:
    """A trial of one token, for when there is no time for more. It shows only whether the feature is taken."""
    return apis.with_limit(trial(name, 0, baseline)[0], 1)


def is_token_probe(name: str, op: Op, baseline: Baseline) -> bool:
    """Whether this request that was sent is the feature's `token_probe`, whose limit may have been raised since."""
    limit = apis.promises_of(op).max_tokens or 0
    least = max(1, baseline.dialect.least_limit, apis.APIS[op.api].least_limit)
    if FEATURES[name].needs_effect or limit > least:
        return False
    return limit < (apis.promises_of(trial(name, 0, baseline)[0]).max_tokens or 0)


def continuation(op: Op, reply_id: str) -> Op:
    """The second request of a trial of `chains`, which continues the stored reply to `op`."""
    return apis.changed(op, Request(turns=[user(_GO_ON)], previous=reply_id, stored=False))


def is_continuation(op: Op) -> bool:
    return _GO_ON in apis.texts_of(op)


def has_style(kind: str, style: str, op: Op) -> bool:
    """Whether the request has this kind of constraint, in the fields of this style."""
    found = constraint_in_style(op.body, style)
    return found is not None and found[0] == kind


def features_of(op: Op) -> set[str]:
    """The features that a request written by the user relies on."""
    promises = apis.promises_of(op)
    if promises.inputs:
        return set()
    names = {name for name, feature in FEATURES.items() if feature.used_by(promises)}
    return names | {"chains"} if op.continues else names


def forced_text(exchange: Exchange) -> str:
    """The token that fills the whole reply, if one does. The first may lack its leading blank."""
    choice = exchange.reply.first
    text = choice.reasoning + choice.content
    length = apis.promises_of(exchange.op).max_tokens or FORCED_LENGTH
    size = -(-len(text) // length)
    token = text[-size:]
    return token if text and (token * length).strip() == text.strip() else ""


def is_unsupported(error: Refusal) -> bool:
    """Whether the server turns the request down, as against failing at it. Some servers say so with a 5xx."""
    return 400 <= error.code < 500 or is_deliberate(error)


def is_deliberate(error: Refusal) -> bool:
    """Whether the server says that it lacks the feature, or lacks it with or without streaming.

    An exception that happens to use the same words is a failure.
    """
    words = error.message
    says_so = _UNSUPPORTED.search(words) or (_ABOUT_STREAMING.search(words) and _INCOMPATIBLE.search(words))
    return error.code in (401, 403, 404, 405, 501) or bool(says_so and not _EXCEPTION.search(words))
