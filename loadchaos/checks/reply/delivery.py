"""The tokens that a server counted, against the text that it delivered."""

from msgspec.structs import replace

from loadchaos.apis.decoder import WORDS_PER_TOKEN
from loadchaos.checks.reply.case import Case, Checks, Result, result
from loadchaos.checks.reply.isolation import forced_word
from loadchaos.checks.reply.tools import is_call_forced
from loadchaos.checks.reply.usage import (
    counted_tokens,
    delivered_text,
    miscount,
    reasoning_tokens,
    tokens_beyond_text,
    visible_tokens,
)
from loadchaos.data.exchange import clip
from loadchaos.data.finding import Confidence, Symptom
from loadchaos.judge.deviation import text_of
from loadchaos.judge.tolerances import LETTERS_PER_TOKEN, UNSEEN_AROUND_TEXT, UNSEEN_TOKENS, is_too_little

checks = Checks()

_CALL_OPENING_TOKENS = 32
"""A parser holds back a call until it has read the name. This is allowed if the baseline did not measure it."""
_FIRST_ARGUMENT_TOKENS = 4
"""A parser may still hold back a call while it reads the name of the first argument."""

_PART_LOST = "Part of a reply was counted and not delivered"


@checks.define(
    "Every token that is counted is delivered",
    "lost-output",
    "No reply had `usage` that can be held against its text, as stops, `n` and hidden reasoning prevent that. "
    "Add a plain `chat` workload.",
)
def _all_delivered(case: Case) -> Result:
    promises, choice, tokens = case.promises, case.choices[0], visible_tokens(case)
    if tokens is None:
        return None
    text = delivered_text(case)
    if forced_word(case) and not choice.refusal:
        return _forced_tokens(case, tokens, text)
    # These two can make a model write special tokens, which have no text.
    if promises.ignore_eos or promises.logit_bias:
        if not text and tokens > UNSEEN_TOKENS:
            case.excuse("request-settings")
        return None
    if promises.tools and choice.finish == "length" and not choice.calls and (not text or is_call_forced(case)):
        return result(_dropped_call(case, tokens), tested=bool(text))
    if not text:
        return _empty(case, tokens)
    # The markup around a call is counted and not delivered, and its length is not known.
    # Reasoning that is counted apart may be shown only as a summary.
    tokens -= UNSEEN_AROUND_TEXT + reasoning_tokens(case)
    if promises.tools or not is_too_little(text, case.exchange.row.chunks, tokens):
        return _without_answer(case)
    is_impossible = tokens > len(text.encode()) and not _may_be_stripped(case)
    return [_lost(case, "part", _PART_LOST, "certain" if is_impossible else "control")]


def _may_be_stripped(case: Case) -> bool:
    """A parser may take markup out. Under a format, llama.cpp allows blanks and a code fence around the JSON."""
    return bool(case.promises.tools or case.promises.json)


def _empty(case: Case, tokens: int) -> Result:
    if tokens > UNSEEN_TOKENS:
        title = "A reply is empty though tokens were counted"
        return [_lost(case, "all", title, "control" if _may_be_stripped(case) else "certain")]
    if case.choices[0].finish == "stop" and case.promises.templated:
        promise, seen = "A question gets an answer.", "no text, finish_reason `stop`"
        return [Symptom("degenerate", "empty", "A reply is empty", promise, seen, "control")]
    return None


def _without_answer(case: Case) -> list[Symptom]:
    """A model may end its turn while it still reasons, and a parser may take the answer for more reasoning."""
    promises, choice = case.promises, case.choices[0]
    # Under a format or with tools, their own checks miss the answer.
    if choice.reached_answer or choice.is_bare_header or not choice.reasoning or promises.shaped:
        return []
    if case.was_cut(choice):
        case.excuse("cut-short")
        return []
    title, promise = "A reply has reasoning and no answer", "A question gets an answer."
    seen = f"finish_reason `{choice.finish}` after …{choice.reasoning[-120:]!r}"
    return [Symptom("degenerate", "no-answer", title, promise, seen, "control", "reasoning")]


def _lost(case: Case, cause: str, title: str, confidence: Confidence) -> Symptom:
    text, finish = clip(delivered_text(case), 100), case.choices[0].finish
    seen = f"{counted_tokens(case)} tokens counted, finish_reason `{finish}`, and delivered: {text!r}"
    return Symptom("lost-output", cause, title, "Every token that is counted is delivered.", seen, confidence)


def _forced_tokens(case: Case, tokens: int, text: str) -> list[Symptom]:
    """With one token forced, the tokens in the text can be counted exactly."""
    came, limit = text.count(forced_word(case).strip()), case.promises.max_tokens
    if came < min(tokens, limit or tokens):
        return [_lost(case, "part", _PART_LOST, "certain")]
    if came > tokens:
        seen = f"the forced token came {came} times, and {tokens} tokens were counted"
        return [miscount("low", "More was delivered than was generated", "Each token is delivered once.", seen)]
    if case.choices[0].finish == "stop" and case.promises.ignore_eos:
        case.excuse("request-settings")
    elif case.choices[0].finish == "stop":
        promise = "A reply of forced tokens can end only at its limit, with `length`."
        seen = f"`stop` after {tokens} of {limit} tokens"
        return [Symptom("stream-cut", "invented-stop", "A cut reply is reported as finished", promise, seen, "control")]
    return []


def _argument_tokens(case: Case, tokens: int) -> int:
    """The least that a cut reply spent on arguments, given the whole reply that had the same text before its call.

    Few servers state how long the reasoning was, and its text gives only a loose bound. Here it cancels out.
    """
    if case.twin is None or case.twin.row.estimated or len(case.twin.reply.choices) != 1:
        return 0
    cut, whole = case.choices[0], case.twin.reply.first
    if not whole.calls or text_of(cut) != text_of(whole):
        return 0
    words = sum(len(call.arguments.split()) for call in whole.calls)
    return int(words / WORDS_PER_TOKEN) - (case.twin.row.tokens - tokens)


def _dropped_call(case: Case, tokens: int) -> list[Symptom]:
    """A parser may hold back the opening of a call that the limit cuts, but not its arguments."""
    how = "streamed" if case.promises.streamed else "not streamed"
    is_measured = case.baseline.call_tokens > 0 and is_call_forced(case)
    title = f"A call cut by max_tokens was dropped ({how})"
    dropped = _lost(case, f"cut-call {how}", title, "certain" if is_measured else "hint")
    if case.twin and is_call_forced(case) and _argument_tokens(case, tokens) > _FIRST_ARGUMENT_TOKENS:
        arguments = clip(case.twin.reply.first.calls[-1].arguments, 100)
        seen = (
            f"{tokens} tokens counted, finish_reason `length`, and no call; uncut, the same reply has "
            f"{case.twin.row.tokens} tokens and ends in the arguments {arguments!r}"
        )
        return [replace(dropped, seen=seen, confidence="certain")]
    name_tokens = max(len(tool.name) for tool in case.promises.tools) // LETTERS_PER_TOKEN
    opening_tokens = case.baseline.call_tokens + name_tokens if is_measured else _CALL_OPENING_TOKENS
    if tokens_beyond_text(case) > opening_tokens:
        return [dropped]
    case.excuse("hidden-tokens")
    return []
