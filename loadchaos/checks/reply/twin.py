"""Two requests that differ in one thing. Text drifts with the batch, so structure and counts are compared."""

import json

from loadchaos.apis import promises_of, texts_of, turns_of
from loadchaos.apis.meaning import Item, conversation_of
from loadchaos.checks.reply.case import Case, Checks, Result, result
from loadchaos.checks.reply.usage import may_take_two_passes
from loadchaos.data.exchange import Exchange, clip
from loadchaos.data.finding import Confidence, Symptom
from loadchaos.data.json_values import leading_value
from loadchaos.traffic import salts
from loadchaos.traffic.ingredients.pairs import ACROSS_SALTS
from loadchaos.traffic.known import COUNTING_TASK

checks = Checks()
"""These run only when both replies are complete and neither has a symptom that would explain a difference."""

_MISSING_WORDS = 2
"""One word may differ where the limit cut the two replies."""
_DISTINCT_WORDS = 8
"""A text with fewer different words may stand inside another text by chance."""
_NOT_A_LOOP = 0.5
"""The share of different words that shows a text to be no loop. In a loop, any shorter text fits inside the longer."""
_SAME_AFTER, _BROKEN_CHARS = 6, 4
"""Two replies are one generation if this many characters agree again, within that many of the damage."""
_AFTER_THE_VALUE = 4
"""A newline or two may follow a JSON value before the stop token. This many characters show that it had its chance."""
_LONG_ANSWER = 400
"""In characters. A value that is still open after this many has had many chances to close."""
_ROUGH_FACTOR = 3
"""An estimate of a text's tokens is not off by this factor."""
_TELLING_WORDS = 24
"""So many more words show in any estimate, however it rounds."""

_HUNT_SENDS_PAIRS = "`hunt` sends such pairs, and so does a script's step with `twin`."


@checks.define(
    "A streamed reply agrees with the same reply not streamed",
    "lost-output",
    f"No request was completed both streamed and not, on a model that takes temperature 0. {_HUNT_SENDS_PAIRS}",
)
def _same_both_ways(case: Case) -> Result:
    if case.twin is None or promises_of(case.twin.op).streamed == case.promises.streamed:
        return None
    streamed, whole = (case.exchange, case.twin) if case.promises.streamed else (case.twin, case.exchange)
    damage = _lost_words(streamed, whole) or _broken_character(streamed, whole)
    found = _two_lengths(case, streamed, whole), damage
    # Two sampled replies are two generations, so their agreeing in their prompts says nothing of the stream's text.
    return result(filter(None, found), tested=not case.baseline.why_not_greedy)


@checks.define(
    "The arguments of past tool calls reach the prompt",
    "protocol",
    f"No two requests that differ in a past tool call were completed with `usage`. {_HUNT_SENDS_PAIRS}",
)
def _history_reaches_prompt(case: Case) -> Result:
    if case.twin is None or promises_of(case.twin.op).streamed != case.promises.streamed:
        return None
    one, other = case.twin.row.prompt_tokens, case.exchange.row.prompt_tokens
    if not one or not other or _past_calls(case.twin) == _past_calls(case.exchange):
        return None
    if one != other:
        return []
    title = "The arguments of past tool calls do not reach the prompt"
    promise = "Longer arguments in the history make a longer prompt."
    return [Symptom("protocol", "history", title, promise, f"{one} prompt tokens both times", "hint")]


@checks.define(
    "Stop tokens still work under `response_format`",
    "runaway",
    f"No request with a stop token was completed both with `response_format` and without. {_HUNT_SENDS_PAIRS}",
)
def _stops_under_format(case: Case) -> Result:
    if case.twin is None or case.promises.json or case.choices[0].finish != "stop":
        return None
    promises, formatted = promises_of(case.twin.op), case.twin.reply.first
    if not promises.json or promises.streamed != case.promises.streamed or not _same_prompt(case.twin, case.exchange):
        return None
    if case.ended_in_reasoning(formatted):
        return None
    if formatted.finish != "length":
        return []
    # A grammar masks the stop token until the value is finished, so a tight limit may come first. A forced stop token
    # that is allowed and ignored fills the text, which the check of stop tokens sees.
    found = leading_value(formatted.content)
    if found:
        could_stop = len(found[1]) >= _AFTER_THE_VALUE
    else:
        could_stop = len(formatted.content) >= _LONG_ANSWER and not promises.logit_bias
    if not could_stop:
        case.excuse("cut-short")
        return None
    title = "A request stops without response_format and runs to its limit with it"
    promise = "A stop token ends generation under a grammar too."
    return [Symptom("runaway", "pair", title, promise, clip(formatted.content, 160), "hint")]


@checks.define(
    "No cached prefix is shared across salts",
    "cross-talk",
    "No prompt was completed under two salts, on a server that has `cache_salt` and counts cached tokens in `usage`. "
    f"The ingredient `{ACROSS_SALTS}` sends such pairs.",
)
def _salts_apart(case: Case) -> Result:
    op, usage = case.exchange.op, case.exchange.reply.usage
    # Only a salt that was made as the request went out is sure to be new.
    if not (op.follows and ACROSS_SALTS in op.tags and usage and case.baseline.enforces(salts.FEATURE)):
        return None
    if case.promises.choices + case.promises.spare_choices > 1:
        return None  # One choice may hit what another of the same request has computed.
    if not salts.is_hit(case.exchange, case.baseline):
        return []
    title, promise = (
        "A prompt hit the cache under another salt",
        "Requests with different salts share no cached prefix.",
    )
    seen = f"{usage.cached_tokens} of {usage.prompt_tokens} prompt tokens were cached, under a salt never sent before"
    return [Symptom("cross-talk", "salt", title, promise, seen, where="usage")]


def is_repeat(case: Case) -> bool:
    """Whether the earlier request is this one again through the same API, which is what the checks here compare."""
    return case.twin is not None and case.twin.op.api == case.exchange.op.api and not case.exchange.op.continues


def _past_calls(exchange: Exchange) -> list[Item]:
    return [item for item in conversation_of(exchange.op) if item.kind == "call"]


def _same_prompt(one: Exchange, other: Exchange) -> bool:
    return turns_of(one.op) == turns_of(other.op)


def _two_lengths(case: Case, streamed: Exchange, whole: Exchange) -> Symptom | None:
    one, other = streamed.row.prompt_tokens, whole.row.prompt_tokens
    if not one or not other or one == other:
        return None
    # A gateway that estimates a stream's usage, and a server that leaves cached tokens out of the count, differ on
    # every pair, the baseline's included. That is a habit, and only warns as far as it can explain the counts.
    at_start = case.baseline.prompt_tokens
    agreed_at_start = "chat" in at_start and at_start["chat"] == at_start.get("chat, not streamed")
    agreed_at_start |= "counts-prompts-alike" in case.baseline.habits
    cached = [(side.reply.usage and side.reply.usage.cached_tokens) or 0 for side in (streamed, whole)]
    is_explained = one + cached[0] == other + cached[1] or may_take_two_passes(case)
    is_fault = agreed_at_start or _is_no_estimate(case)
    confidence: Confidence = "certain" if is_fault and not is_explained else "hint"
    title, promise = "One prompt has two lengths, streamed and not", "The same prompt_tokens both ways."
    return Symptom("protocol", "pair-prompt", title, promise, f"{one} streamed, {other} not", confidence, "usage")


def _is_no_estimate(case: Case) -> bool:
    """Whether the counts are further apart than a rough estimate or an unstated cache hit can put them.

    A hit would make the later count the lower one. An estimate may leave out the template, the tools and any media,
    but not most of the words, and it has no more tokens than the request has bytes.
    """
    assert case.twin is not None
    earlier, later = case.twin.row.prompt_tokens, case.exchange.row.prompt_tokens
    if later < earlier:
        return False
    if case.promises.streamed:
        return later > _ROUGH_FACTOR * earlier + len(json.dumps(case.exchange.op.body))
    words = sum(len(text.split()) for text in texts_of(case.twin.op))
    if _ROUGH_FACTOR * earlier < min(words, later):
        return True
    # Whatever an estimate adds to each prompt, it grows with the words beyond those of the baseline's prompt.
    more_words, at_start = words - len(COUNTING_TASK.split()), case.baseline.prompt_tokens.get("chat")
    # A system turn takes the place of the template's own, which may be longer.
    has_system = any(turn.role == "system" for turn in turns_of(case.twin.op))
    if at_start is None or has_system or more_words < _TELLING_WORDS or later - earlier < more_words / 2:
        return False
    return _ROUGH_FACTOR * (earlier - at_start) < more_words


def _lost_words(streamed: Exchange, whole: Exchange) -> Symptom | None:
    """Finds a stream that is the whole reply with some words left out, for the same count of tokens."""
    part, text = streamed.reply.first.content.rstrip("\ufffd"), whole.reply.first.content
    came, words = part.split(), text.split()
    missing, remaining = len(words) - len(came), iter(words)
    if streamed.row.tokens != whole.row.tokens or missing < _MISSING_WORDS:
        return None
    if len(set(came)) < _DISTINCT_WORDS or len(set(words)) <= _NOT_A_LOOP * len(words):
        return None
    if not all(word in remaining for word in came):
        return None
    title = "A stream lacks words that the whole reply has"
    seen = f"{missing} words fewer, for the same {whole.row.tokens} tokens: {clip(part, 200)}"
    return Symptom("lost-output", "part", title, clip(text, 200), seen, where="content")


def _broken_character(streamed: Exchange, whole: Exchange) -> Symptom | None:
    pieces, text = streamed.reply.first.content.rstrip("\ufffd"), whole.reply.first.content
    before, damage, rest = pieces.partition("\ufffd")
    if not damage or "\ufffd" in text or not text.startswith(before):
        return None
    at, after = len(before), rest.lstrip("\ufffd")[:_SAME_AFTER]
    if len(after) < _SAME_AFTER or after not in text[at : at + _BROKEN_CHARS + _SAME_AFTER] or text[at].isascii():
        return None
    title, start = "A stream breaks a character that the whole reply gets right", max(0, at - 30)
    promise, seen = f"…{text[start : at + 10]}", f"…{pieces[start : start + 40]}"
    return Symptom("bad-encoding", "replaced", title, promise, seen, where="content", mark="\ufffd")
