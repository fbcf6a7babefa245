"""The token counts of a complete reply, against each other and against the request's limit."""

from msgspec.structs import replace

from loadchaos.apis.decoder import WORDS_PER_TOKEN
from loadchaos.apis.promises import Promises
from loadchaos.checks.reply.case import Case, Checks, Result
from loadchaos.data.baseline import Baseline
from loadchaos.data.exchange import EARLY_FINISHES, Exchange, answer_text
from loadchaos.data.finding import Confidence, Symptom
from loadchaos.judge.tolerances import LIMIT_SLACK, MARKUP_TOKENS, SPARE_WORDS

checks = Checks()

_FULL_CONTEXT = 0.9
"""Past this share of the context, `length` may mean that the context is full: servers keep some of it in reserve."""
_LEAST_CONTEXT = 2048
"""The context assumed of a server that does not state its own; few are started with less."""
_WITHHOLDING_FINISHES = {"content_filter", *EARLY_FINISHES}

NO_USAGE = "No complete reply came with `usage`. A stream carries it only with `stream_options.include_usage`."


def with_reasoning_counted(exchange: Exchange, promises: Promises, baseline: Baseline) -> Exchange:
    """The exchange with its reasoning inside `completion_tokens`, if the server counted it in the total alone."""
    usage = exchange.reply.usage
    if usage is None or usage.completion_tokens is None or usage.completion_tokens < 0:
        return exchange
    apart = (usage.generated_tokens or 0) - usage.completion_tokens
    if not apart:
        return exchange
    shown = " ".join(choice.reasoning for choice in exchange.reply.choices.values()).strip()
    if usage.reasoning_tokens:
        is_reasoning = apart == usage.reasoning_tokens
    elif shown:
        is_reasoning = _words_fit(shown, apart)
    else:
        is_reasoning = "totals-add-up" not in baseline.habits and (
            baseline.reasoning_tokens > 0 or "thinks-unseen" in baseline.habits or promises.switches_reasoning
        )
    if not is_reasoning:
        return exchange
    whole = replace(usage, completion_tokens=usage.generated_tokens, reasoning_tokens=apart)
    return replace(exchange, reply=replace(exchange.reply, usage=whole))


def _words_fit(text: str, tokens: int) -> bool:
    return len(text.split()) <= WORDS_PER_TOKEN * tokens + SPARE_WORDS


def counted_tokens(case: Case) -> int | None:
    usage = case.exchange.reply.usage
    return usage.completion_tokens if usage else None


def reasoning_tokens(case: Case) -> int:
    """Those that usage states. Servers differ in whether `completion_tokens` and `max_tokens` include them."""
    usage = case.exchange.reply.usage
    return max(0, usage.reasoning_tokens or 0) if usage else 0


def visible_tokens(case: Case) -> int | None:
    """The count of tokens, unless some may rightly have been withheld or some text rightly not counted."""
    promises, choice, habits = case.promises, case.choices[0], case.baseline.habits
    has_other_choices = promises.choices > 1 or promises.spare_choices > 0
    if promises.echo or case.has_stops or has_other_choices or choice.finish in _WITHHOLDING_FINISHES:
        return None
    if "thinks-unseen" in habits or ((reasoning_tokens(case) or promises.switches_reasoning) and not choice.reasoning):
        # Hidden reasoning spoils the count. But an answer that met a limit of its own is as long as that limit.
        is_full_answer = "limits-answer-only" in habits and choice.finish == "length" and choice.reached_answer
        if is_full_answer and promises.max_tokens and _has_room(case, counted_tokens(case) or 0):
            return min(counted_tokens(case) or 0, promises.max_tokens + reasoning_tokens(case)) or None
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


def least_answer_tokens(case: Case) -> int:
    """What the count leaves for the answers, when the reasoning is taken to be as long as it can have been."""
    shown_bytes = sum(len(choice.reasoning.encode()) for choice in case.choices)
    may_be_hidden = "thinks-unseen" in case.baseline.habits or (case.may_think and not shown_bytes)
    if may_be_hidden and not reasoning_tokens(case):
        return 0
    return (counted_tokens(case) or 0) - (reasoning_tokens(case) or shown_bytes)


def may_take_two_passes(case: Case) -> bool:
    """Ollama lets the model think with no format, and then answer in a second pass. Usage is that of the second."""
    return bool(case.promises.json and case.choices[0].reasoning) and not reasoning_tokens(case)


def miscount(cause: str, title: str, promise: str, seen: str, confidence: Confidence = "certain") -> Symptom:
    return Symptom("protocol", f"usage-{cause}", title, promise, seen, confidence, "usage")


@checks.define("Token counts in `usage` add up", "protocol", NO_USAGE)
def _adds_up(case: Case) -> Result:
    usage, promises, baseline = case.exchange.reply.usage, case.promises, case.baseline
    if usage is None or usage.completion_tokens is None:
        return _missing_usage(case)
    prompt, tokens = usage.prompt_tokens or 0, usage.completion_tokens
    excess = 0 if usage.total_tokens is None else usage.total_tokens - prompt - tokens
    seen = f"prompt {usage.prompt_tokens}, completion {tokens}, total {usage.total_tokens}"
    if tokens < 0 or prompt < 0 or excess:
        return [miscount("sum", "Usage does not add up", "prompt + completion = total.", seen)]
    # Some servers count only one of several choices.
    text, most_tokens = delivered_text(case), tokens * promises.choices
    if promises.echo or _words_fit(text, most_tokens):
        return []
    seen = f"{len(text.split())} words; {seen}"
    if may_take_two_passes(case) and _words_fit(" ".join(map(answer_text, case.choices)), most_tokens):
        title = "Under a format, usage leaves the reasoning out"
        return [miscount("answer-only", title, "completion_tokens counts the reasoning too.", seen, "hint")]
    # A server that always reports 0 does not count at all.
    confidence: Confidence = "certain" if tokens or "counts-right" in baseline.habits else "hint"
    title, promise = "Usage counts fewer tokens than were delivered", "completion_tokens counts what was delivered."
    return [miscount("low", title, promise, seen, confidence)]


def _missing_usage(case: Case) -> Result:
    if not case.promises.wants_usage:
        return None
    if not case.baseline.enforces("usage"):
        case.excuse("seen-at-baseline")
        return None
    return [miscount("missing", "A reply came without usage", "Usage comes, as it did at the start.", "none")]


@checks.define(
    "Replies end at `max_tokens`, no later and no sooner",
    "runaway",
    "No reply with `usage` ran to its `max_tokens`. Lower `max_tokens` in a workload.",
    owns_failures=True,
)
def _keeps_to_limit(case: Case) -> Result:
    tokens, limit = counted_tokens(case), case.promises.max_tokens
    if tokens is None or limit is None:
        return None
    overrun = _overrun(case, tokens, limit)
    if overrun:
        title, promise = "A reply is longer than max_tokens", f"At most {limit} tokens a choice."
        return [Symptom("runaway", "max-tokens", title, promise, *overrun, "usage")]
    if case.choices[0].finish != "length":
        return None
    if case.promises.choices == 1 and 0 < tokens < limit - LIMIT_SLACK:
        return _cut_early(case, tokens, limit)
    return []


def _cut_early(case: Case, tokens: int, limit: int) -> list[Symptom]:
    """For a reply that says `length`, and counts fewer tokens than its limit."""
    uncounted = reasoning_tokens(case)
    if may_take_two_passes(case):
        uncounted = len(case.choices[0].reasoning.encode())
    if tokens + uncounted >= limit - LIMIT_SLACK:
        case.excuse("hidden-tokens")
        return []
    if not _has_room(case, tokens):
        case.excuse("cut-short")
        return []
    promise = "`length` means that max_tokens or the context was reached."
    seen = f"`length` after {tokens} of {limit} tokens"
    return [Symptom("protocol", "early-length", "A reply was cut before its limit", promise, seen, "control")]


def _overrun(case: Case, tokens: int, limit: int) -> tuple[str, Confidence] | None:
    """What shows that the reply passed its limit, if anything does."""
    habits, choices = case.baseline.habits, max(case.promises.choices, len(case.choices)) + case.promises.spare_choices
    allowed = limit * choices + LIMIT_SLACK
    if tokens <= allowed:
        return None
    # Where reasoning blurs the count, the answer's own words still show that it is too long.
    answers = "" if case.promises.echo else " ".join(map(answer_text, case.choices))
    words = len(answers.split())
    if not _words_fit(answers, allowed):
        return f"{tokens} tokens, and {words} words of answer", "certain"
    if "limits-answer-only" in habits:
        answer_tokens = least_answer_tokens(case)
        if answer_tokens > allowed + MARKUP_TOKENS * choices:
            return f"at least {answer_tokens} tokens of answer", "certain"
        if words > allowed + SPARE_WORDS:
            return f"{words} words of answer", "control"
        case.excuse("seen-at-baseline")
        return None
    if not case.choices[0].reasoning and tokens - reasoning_tokens(case) <= allowed:
        case.excuse("hidden-tokens")
        return None
    return f"{tokens} tokens", "control" if "thinks-unseen" in habits else "certain"


def _has_room(case: Case, tokens: int) -> bool:
    usage = case.exchange.reply.usage
    prompt = (usage and usage.prompt_tokens) or 0
    return prompt + tokens < _FULL_CONTEXT * (case.baseline.context or _LEAST_CONTEXT)
