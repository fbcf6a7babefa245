"""The token counts of a complete reply, against each other and against the request's limit."""

from loadchaos.apis.decoder import WORDS_PER_TOKEN
from loadchaos.check.reply.case import Case, Checks, Result
from loadchaos.data.finding import Confidence, Symptom

checks = Checks()

LIMIT_SLACK = 1
"""Servers differ in whether they count the end token, so a count may miss max_tokens by one either way."""
SPARE_WORDS = 4
"""A parser may add a few words that the model did not generate."""
_FULL_CONTEXT = 0.9
"""Past this share of the context, `length` may mean that the context is full: servers keep some of it in reserve."""
_LEAST_CONTEXT = 2048
"""The context assumed of a server that does not state its own; few are started with less."""

NO_USAGE = "No complete reply came with `usage`. A stream carries it only with `stream_options.include_usage`."


def counted_tokens(case: Case) -> int | None:
    usage = case.exchange.reply.usage
    return usage.completion_tokens if usage else None


def reasoning_tokens(case: Case) -> int:
    """Those that usage states. Servers differ in whether `completion_tokens` and `max_tokens` include them."""
    usage = case.exchange.reply.usage
    return max(0, usage.reasoning_tokens or 0) if usage else 0


def visible_tokens(case: Case) -> int | None:
    """The count of tokens, unless some may rightly have been withheld or some text rightly not counted."""
    promises, choice = case.promises, case.choices[0]
    if "thinks-unseen" in case.baseline.habits:
        return None
    if (reasoning_tokens(case) or promises.switches_reasoning) and not choice.reasoning:
        return None
    if promises.echo or case.has_stops or promises.choices > 1 or choice.finish == "content_filter":
        return None
    return counted_tokens(case)


def tokens_beyond_text(case: Case) -> int:
    """The least number of tokens that the reply spent on calls, taking each byte of its text for a token."""
    choice = case.choices[0]
    thinking = reasoning_tokens(case) or len(choice.reasoning.encode())
    return (visible_tokens(case) or 0) - thinking - len((choice.content + choice.refusal).encode())


def delivered_text(case: Case) -> str:
    """All that the reply's tokens can have been spent on."""
    text = ""
    for choice in case.choices:
        text += choice.reasoning + choice.content + choice.refusal
        for call in choice.calls:
            text += call.name + call.arguments
    return text


def miscount(cause: str, title: str, promise: str, seen: str, confidence: Confidence = "certain") -> Symptom:
    return Symptom("protocol", f"usage-{cause}", title, promise, seen, confidence, "usage")


@checks.define("Token counts in `usage` add up", "protocol", NO_USAGE)
def _adds_up(case: Case) -> Result:
    usage, promises, baseline = case.exchange.reply.usage, case.promises, case.baseline
    if usage is None or (tokens := usage.completion_tokens) is None:
        if promises.wants_usage and baseline.enforces("usage"):
            return [miscount("missing", "A reply came without usage", "Usage comes, as it did at the start.", "none")]
        return None
    prompt = usage.prompt_tokens or 0
    excess = 0 if usage.total_tokens is None else usage.total_tokens - prompt - tokens
    # Some gateways count reasoning in the total alone.
    is_wrong = (
        tokens < 0
        or prompt < 0
        or excess < 0
        or (excess > 0 and not (baseline.reasoning_tokens or usage.reasoning_tokens))
    )
    words = 0 if promises.echo else len(delivered_text(case).split())
    if not is_wrong and words <= WORDS_PER_TOKEN * tokens * promises.choices + SPARE_WORDS:
        return []
    seen = f"prompt {usage.prompt_tokens}, completion {tokens}, total {usage.total_tokens}"
    if is_wrong:
        return [miscount("sum", "Usage does not add up", "prompt + completion = total.", seen)]
    # A server that always reports 0 does not count at all.
    confidence: Confidence = "certain" if tokens or "counts-right" in baseline.habits else "hint"
    title, promise = "Usage counts fewer tokens than were delivered", "completion_tokens counts what was delivered."
    return [miscount("low", title, promise, f"{words} words; {seen}", confidence)]


@checks.define(
    "Replies end at `max_tokens`, no later and no sooner",
    "runaway",
    "No reply with `usage` ran to its `max_tokens`. Lower `max_tokens` in a workload.",
    owns_failures=True,
)
def _keeps_to_limit(case: Case) -> Result:
    tokens, limit, choices = counted_tokens(case), case.promises.max_tokens, case.promises.choices
    if tokens is None or limit is None:
        return None
    hidden = 0 if case.choices[0].reasoning else reasoning_tokens(case)
    if tokens - hidden > limit * choices + LIMIT_SLACK:
        confidence: Confidence = "hint" if "thinks-unseen" in case.baseline.habits else "certain"
        title, promise = "A reply is longer than max_tokens", f"At most {limit} tokens a choice."
        return [Symptom("runaway", "max-tokens", title, promise, f"{tokens} tokens", confidence, "usage")]
    if case.choices[0].finish != "length":
        return None
    if choices == 1 and 0 < tokens < limit - LIMIT_SLACK - reasoning_tokens(case) and _has_room(case, tokens):
        promise = "`length` means that max_tokens or the context was reached."
        seen = f"`length` after {tokens} of {limit} tokens"
        return [Symptom("protocol", "early-length", "A reply was cut before its limit", promise, seen, "control")]
    return []


def _has_room(case: Case, tokens: int) -> bool:
    usage = case.exchange.reply.usage
    prompt = (usage and usage.prompt_tokens) or 0
    return prompt + tokens < _FULL_CONTEXT * (case.baseline.context or _LEAST_CONTEXT)
