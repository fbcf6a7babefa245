"""The token counts of a complete reply, against each other and against what was delivered."""

import re
from collections.abc import Iterator

from loadchaos.check.reply.text import is_forced_token
from loadchaos.check.reply.tools import is_forced, offered
from loadchaos.data.baseline import Baseline
from loadchaos.data.exchange import Exchange, Usage, clip
from loadchaos.data.finding import Confidence, Symptom

_WORD = re.compile(rb" ?(?<![A-Za-z])([A-Za-z][a-z]{1,15})(?![A-Za-z])")
_UNSEEN_TOKENS = 8
"""End, control and partial-character tokens are counted and rightly not delivered."""
_CALL_OPENING_TOKENS, _LEAST_CONTEXT = 32, 2048
_THINKING_SWITCH = re.compile("reasoning|thinking|chat_template_kwargs")
_HIDDEN_REASONING = re.compile(r'"reasoning_tokens": ?[1-9]')


def check(exchange: Exchange, baseline: Baseline) -> Iterator[Symptom]:
    op, usage = exchange.op, exchange.reply.usage
    delivered = "".join(
        choice.reasoning + choice.content + "".join(call.name + call.arguments for call in choice.calls)
        for choice in exchange.reply.choices.values()
    )
    if usage is None or usage.completion_tokens is None:
        options = op.body.get("stream_options")
        asked = not op.streamed or (isinstance(options, dict) and options.get("include_usage"))
        if asked and baseline.enforces("usage"):
            yield _miscount("missing", "A reply came without usage", "Usage comes, as it did at the start.", "none")
        return
    yield from _sums(
        exchange, usage, usage.completion_tokens, 0 if op.body.get("echo") else len(delivered.split()), baseline
    )
    may_think = _HIDDEN_REASONING.search(exchange.raw) or any(_THINKING_SWITCH.search(key) for key in op.body)
    if (
        "thinks-unseen" not in baseline.habits
        and (exchange.reply.first.reasoning or not may_think)
        and not op.body.get("echo")
    ):
        yield from _undelivered(exchange, usage.completion_tokens, delivered, baseline)


def _miscount(cause: str, title: str, promise: str, seen: str, confidence: Confidence = "certain") -> Symptom:
    return Symptom("protocol", f"usage-{cause}", title, promise, seen, confidence, "usage")


def _sums(exchange: Exchange, usage: Usage, tokens: int, words: int, baseline: Baseline) -> Iterator[Symptom]:
    op, prompt = exchange.op, usage.prompt_tokens or 0
    seen = f"prompt {usage.prompt_tokens}, completion {tokens}, total {usage.total_tokens}"
    excess = 0 if usage.total_tokens is None else usage.total_tokens - prompt - tokens
    has_room = op.choices == 1 and prompt + tokens < 0.9 * (baseline.context or _LEAST_CONTEXT)
    # Some gateways count reasoning in the total alone.
    if tokens < 0 or prompt < 0 or excess < 0 or (excess and not baseline.reasoning_tokens):
        yield _miscount("sum", "Usage does not add up", "prompt + completion = total.", seen)
    elif op.max_tokens and tokens > op.max_tokens * op.choices + 1:
        confidence: Confidence = "hint" if "thinks-unseen" in baseline.habits else "certain"
        title, promise = "A reply is longer than max_tokens", f"At most {op.max_tokens} tokens a choice."
        yield Symptom("runaway", "max-tokens", title, promise, f"{tokens} tokens", confidence, "usage")
    elif words > 1.5 * tokens * op.choices + 4:
        confidence = "certain" if tokens or "counts-right" in baseline.habits else "hint"
        promise = "completion_tokens counts what was delivered."
        yield _miscount(
            "low", "Usage counts fewer tokens than were delivered", promise, f"{words} words; {seen}", confidence
        )
    elif exchange.reply.first.finish == "length" and has_room and 0 < tokens < (op.max_tokens or 0) - 1:
        promise = "`length` means that max_tokens or the context was reached."
        seen = f"`length` after {tokens} of {op.max_tokens} tokens"
        yield Symptom("protocol", "early-length", "A reply was cut before its limit", promise, seen, "control")


def _undelivered(exchange: Exchange, tokens: int, delivered: str, baseline: Baseline) -> Iterator[Symptom]:
    op, choice = exchange.op, exchange.reply.first

    def lost(cause: str, title: str, confidence: Confidence) -> Symptom:
        seen = f"{tokens} tokens counted, finish_reason `{choice.finish}`, and delivered: {clip(delivered, 100)!r}"
        return Symptom("lost-output", cause, title, "Every token that is counted is delivered.", seen, confidence)

    if op.body.get("stop") or op.body.get("stop_token_ids") or op.choices > 1 or choice.finish == "content_filter":
        return
    if is_forced_token(op, baseline):
        came = delivered.count(baseline.forced_text.strip())
        if came < min(tokens, op.max_tokens or tokens):
            yield lost("part", "Part of a reply was counted and not delivered", "certain")
        elif came > tokens:
            seen = f"the forced token came {came} times, and {tokens} tokens were counted"
            yield _miscount("low", "More was delivered than was generated", "Each token is delivered once.", seen)
        elif choice.finish == "stop" and not op.body.get("ignore_eos"):
            promise = "A reply of forced tokens can end only at its limit, with `length`."
            seen = f"`stop` after {tokens} of {op.max_tokens} tokens"
            yield Symptom(
                "stream-cut", "invented-stop", "A cut reply is reported as finished", promise, seen, "control"
            )
    elif op.body.get("ignore_eos") or op.body.get("logit_bias"):
        return
    elif op.body.get("tools") and not delivered and choice.finish == "length":
        # A parser holds back the opening of a call, and some servers hold back all of it.
        known = bool(baseline.call_tokens) and is_forced(op.body, baseline)
        opening = baseline.call_tokens + max(map(len, offered(op.body)), default=0) // 2
        if tokens > (opening if known else _CALL_OPENING_TOKENS):
            how = "streamed" if op.streamed else "not streamed"
            yield lost(
                f"cut-call {how}", f"A call cut by max_tokens was dropped ({how})", "certain" if known else "hint"
            )
    elif not delivered and tokens > _UNSEEN_TOKENS:
        yield lost(
            "all", "A reply is empty though tokens were counted", "control" if op.body.get("tools") else "certain"
        )
    elif not op.body.get("tools") and _is_too_little(delivered, exchange.row.chunks, tokens - 2 * _UNSEEN_TOKENS):
        impossible = tokens > len(delivered.encode()) + 2 * _UNSEEN_TOKENS
        yield lost("part", "Part of a reply was counted and not delivered", "certain" if impossible else "control")
    elif not delivered and choice.finish == "stop" and op.api == "chat":
        promise = "A question gets an answer."
        yield Symptom("degenerate", "empty", "A reply is empty", promise, "no text, finish_reason `stop`", "control")


def _is_too_little(text: str, chunks: int, tokens: int) -> bool:
    """A token fills at most one chunk and at least one byte, and in ordinary words two letters or more on average."""
    if tokens <= chunks:
        return False
    parts = _WORD.split(text.encode())
    between, words = parts[::2], parts[1::2]
    return tokens > sum(map(len, between)) + sum(map(len, words)) / 2
