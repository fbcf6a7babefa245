"""The one thing that a finding saw, as data that the standalone script can evaluate.

An assertion looks at the steps' replies, at two of them side by side, at a small request sent afterwards, or at a
gauge. It is empty when the script has no way to see the fault. The facts and tests that a condition may name are
in standalone.py.
"""

import json
import re
from typing import Any

from loadchaos.apis import promises_of, script_readers, texts_of
from loadchaos.apis.cost import cost_of
from loadchaos.apis.decoder import WORDS_PER_TOKEN
from loadchaos.data.baseline import Baseline
from loadchaos.data.codes import CODES
from loadchaos.data.exchange import EARLY_FINISHES, Exchange
from loadchaos.data.finding import Example, Finding
from loadchaos.data.json_values import leading_value
from loadchaos.data.op import Op
from loadchaos.data.units import Json
from loadchaos.data.wording import GAP, skeleton, without_frames
from loadchaos.judge import causes
from loadchaos.judge.deviation import kept_logprobs, terms_of
from loadchaos.judge.tolerances import (
    BANGS,
    FREEZE_S,
    LIMIT_SLACK,
    MARKUP_TOKENS,
    SHORT_LOOP_TIMES,
    SPARE_WORDS,
    STOP_OVERHANG,
    TRAILING_BLANKS,
    UNIT_SLACK,
    UNSEEN_AROUND_TEXT,
    UNSEEN_TOKENS,
    most_call_tokens,
    prompt_growth,
    template_tokens,
)
from loadchaos.shrink import standalone
from loadchaos.target.metrics import GAUGE_NAMES
from loadchaos.traffic.marker import markers_in
from loadchaos.traffic.salts import shared_tokens

Condition = tuple[str, str, Any]
Rule = dict[str, list[Condition]]

_RUNNING = list(GAUGE_NAMES["running"])
_KV = list(GAUGE_NAMES["kv"])
_OTHER_POOLS = list(GAUGE_NAMES["other_pools"])
_KV_MARGIN = 0.0005
"""An idle server's KV gauge may differ from its earlier value by rounding."""
_DYING_S = 1.0
"""A server that has met a fatal error may go on answering for a moment."""

_NO_ERROR: list[Condition] = [("status", "==", 200), ("error", "==", "")]
_HAS_TEXT: list[Condition] = [*_NO_ERROR, ("all text", "!=", "")]
_FINISHED: list[Condition] = [*_NO_ERROR, ("finish", "!=", "")]
_UNCUT: list[Condition] = [
    *_NO_ERROR,
    ("finish", "is none of", ["", "length", "content_filter", "repetition", *sorted(EARLY_FINISHES)]),
    ("refusal", "==", ""),
]
_COUNTED: list[Condition] = [*_FINISHED, ("tokens", "!=", None)]
_NOT_REFUSED: list[Condition] = [("status", "is none of", [400, 401, 403, 404, 429])]


def assertion_of(finding: Finding, steps: list[Op], baseline: Baseline, drain_s: float) -> Json:
    example = finding.examples[0] if finding.examples else None
    match finding.code, finding.cause:
        case ("orphan", _) | ("leak", "slots"):
            return {"gauge": _RUNNING, "margin": 0, "for_s": drain_s}
        case "leak", "kv":
            return {"gauge": _KV, "other_pools": _OTHER_POOLS, "margin": _KV_MARGIN, "for_s": drain_s}
        case "leak", "quota":
            return _afterwards(_rule([], ("status", "==", 429)), drain_s)
        case ("crash", _) | ("server-error", causes.CONNECT):
            return _afterwards(_rule(_NOT_REFUSED, ("finish", "==", "")), _DYING_S)
        case "hang", _:
            return _afterwards(_rule([], ("silent", "==", True)), 0)
        case "poisoned", cause if cause not in CODES or cause == "server-error":
            return _afterwards(_rule([("status", "!=", 429)], ("error", "!=", "")), _DYING_S)
        case "poisoned", _ if example and example.symptom.mark:
            return _afterwards(_holds([example.symptom.mark[:BANGS]]), 0)
        case "corruption", _ if compared := [step for step in steps if step.expect.same]:
            return _of_twins(compared, steps, baseline)
        case "cross-talk", "salt":
            rule = _rule(_COUNTED, ("cached tokens", ">", shared_tokens(baseline)))
            rules = {step.name: rule for step in steps if step.follows and step.api in ("chat", "completions")}
            return {"replies": rules} if rules else {}
        case _, causes.DEVIATES | causes.FOREIGN if baseline.vectors:
            limit = baseline.vectors.tolerance
            rule = _rule([("distance from alone", "!=", None)], ("distance from alone", ">", limit))
            texts = [text for step in steps for text in promises_of(step).inputs if text]
            return {"replies": {step.name: rule for step in steps}, "alone": texts}
        case _, "chain" | "apis-prompt":
            rules = {step.name: _prompt_rule(finding, step, steps) for step in steps if step.compared_with}
            return {"replies": rules} if rules else {}
        case "stalled", _:
            rules = {step.name: _rule([], ("silent", "==", True)) for step in steps if not step.leave}
            return {"replies": rules} if rules else {}
        case "slowdown", "freeze":
            prefill_s = baseline.prefill_s * sum(cost_of(step) for step in steps if not step.expect.invalid)
            rule = _rule(_HAS_TEXT, ("longest pause", ">", round(FREEZE_S + prefill_s, 1)))
            rules = {step.name: rule for step in steps if promises_of(step).streamed}
            return {"replies": rules} if rules else {}
    return _of_replies(example, steps, baseline) if example else {}


def _of_twins(compared: list[Op], steps: list[Op], baseline: Baseline) -> Json:
    """All the compared steps are copies of one request, and are held to one relation."""
    first = compared[0]
    suspected = next((step for step in steps if step.name == first.scores), first)
    return {
        "twins": {step.name: step.compared_with for step in compared},
        "same": first.expect.same,
        "within": first.expect.within,
        "terms": terms_of(suspected, baseline)._asdict(),
        "kept_logprobs": kept_logprobs(suspected),
    }


def _prompt_rule(finding: Finding, step: Op, steps: list[Op]) -> Rule:
    """The step's prompt tokens against those of the step that it continues or repeats."""
    given: list[Condition] = [("prompt growth", "!=", None)]
    if not step.continues:
        tokens = finding.examples[0].exchange.row.prompt_tokens if finding.examples else 0
        return _rule(given, ("prompt gap", ">", template_tokens(step, tokens)))
    limit = next(promises_of(each).max_tokens or 0 for each in steps if each.name == step.continues)
    least, most = prompt_growth("", limit, " ".join(texts_of(step)))
    return _rule(given, ("prompt growth", ">", most) if finding.code == "cross-talk" else ("prompt growth", "<", least))


def _afterwards(rule: Rule, after_s: float) -> Json:
    return {"afterwards": rule, "after_s": after_s}


def _of_replies(example: Example, steps: list[Op], baseline: Baseline) -> Json:
    # A rule that misses the very reply that showed the fault would pass a faulty server.
    own = _reply_rule(example, example.exchange.op, steps, baseline)
    if own is None or not standalone.shows_fault(_as_script_reads(example.exchange), own):
        return {}
    rules = {step.name: rule for step in steps if (rule := _reply_rule(example, step, steps, baseline))}
    # Under another model, the forced token's id stands for another text.
    by_token_id = example.symptom.cause in ("bias", "unforced", "stop-token") or (
        example.symptom.code in ("lost-output", "stream-cut") and _forced_word(example.exchange.op, baseline)
    )
    if not rules:
        return {}
    return {"replies": rules, "needs_same_model": True} if by_token_id else {"replies": rules}


def _as_script_reads(exchange: Exchange) -> standalone.Reply:
    reply, read = exchange.reply, standalone.Reply()
    read.status, read.done = exchange.row.status, reply.done
    read.error = (reply.error.message or "an error") if reply.error else ""
    read.flaws = {flaw.kind for flaw in reply.flaws}
    # The check that a rule fits needs no more of a vector than its index, its size and its length.
    read.vectors = [(each.index, [each.norm or 0.0, *[0.0] * each.size][: each.size]) for each in reply.vectors]
    if reply.usage:
        read.usage = [reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens]
        read.reasoning_tokens = reply.usage.reasoning_tokens or 0
    read.logprobs = [(entry.token, entry.logprob, []) for entry in reply.first.logprobs]
    for index, choice in reply.choices.items():
        calls = dict(enumerate({"name": call.name, "arguments": call.arguments} for call in choice.calls))
        read.choices[index].update(content=choice.content, reasoning=choice.reasoning, calls=calls)
        read.choices[index].update(refusal=choice.refusal, finish=choice.finish or "")
    return read


def _rule(given: list[Condition], *fault: Condition) -> Rule:
    return {"given": given, "fault": list(fault)}


def _holds(texts: list[str], fact: str = "all text") -> Rule:
    return _rule(_HAS_TEXT, (fact, "matches", "|".join(map(re.escape, texts))))


def _forced_word(op: Op, baseline: Baseline) -> str:
    promises = promises_of(op)
    if promises.shaped or promises.stops or promises.stop_token_ids:
        return ""
    words = (word for token, word in baseline.forced_words.items() if list(promises.logit_bias) == [str(token)])
    return next(words, "").strip()


def _is_foreign_word(mark: str, op: Op, baseline: Baseline) -> bool:
    """Whether the request neither favours nor holds the forced word that the mark repeats."""
    bias, request = promises_of(op).logit_bias, json.dumps(op.body, ensure_ascii=False)
    return any(
        word in mark and word.strip() not in request and bias.get(str(token), 0) <= 0
        for token, word in baseline.forced_words.items()
    )


def _reply_rule(example: Example, step: Op, steps: list[Op], baseline: Baseline) -> Rule | None:
    """What the example's symptom looks like in the reply to this step. None if this step cannot show it."""
    code = example.symptom.code
    if step.expect.invalid != example.exchange.op.expect.invalid:
        return None
    if code == "server-error":
        return _error_rule(example)
    if code == "bad-tool-call":
        return None if example.symptom.cause == "apis-calls" else _call_rule(example, step, baseline)
    if promises_of(step).inputs:
        return _vector_rule(example, step, baseline)
    if code == "slo":
        return _expect_rule(example, step)
    return (
        _text_rule(example, step, steps, baseline) or _end_rule(example, step) or _count_rule(example, step, baseline)
    )


def _vector_rule(example: Example, step: Op, baseline: Baseline) -> Rule | None:
    count, size = len(promises_of(step).inputs), baseline.vectors.size if baseline.vectors else None
    faults: dict[str, Condition] = {
        "no-choices": ("vector indexes", "==", []),
        "vector-index": ("vector indexes", "!=", list(range(count))),
        "vector-values": ("has a garbage vector", "==", True),
        "vector-norm": ("farthest length from 1", ">", UNIT_SLACK),
    }
    faults |= {"vector-size": ("vector sizes", "!=", [size])} if size else {}
    return (
        _rule(_NO_ERROR, faults[example.symptom.cause]) if example.symptom.cause in faults and not step.leave else None
    )


def _error_rule(example: Example) -> Rule:
    exchange, error = example.exchange, example.exchange.reply.error
    if error is None:
        return _rule(_FINISHED, ("finish", "==", example.symptom.cause))
    status: Condition = ("status", "==", exchange.row.status)
    if example.symptom.cause in (causes.GATEWAY_TIMEOUT, "invalid"):
        return _rule([("status", ">", 0)], status, ("error", "!=", ""))
    # The parts of the message that stay the same from one request to the next.
    steady = skeleton(_telling_line(error.message), exchange.op.body)
    pattern = ".*".join(re.escape(part.strip()) for part in steady.split(GAP))
    return _rule([("status", ">", 0)], status, ("error", "!=", ""), ("error", "matches", pattern))


def _telling_line(message: str) -> str:
    """The first line, or the last of a traceback, whose first line is the same for every fault."""
    lines = message.strip().split("\n")
    return lines[0] if without_frames(message) == message else lines[-1]


def _text_rule(example: Example, step: Op, steps: list[Op], baseline: Baseline) -> Rule | None:
    promises, mark, request = promises_of(step), example.symptom.mark, json.dumps(step.body, ensure_ascii=False)
    token, stop_tokens = _forced_word(step, baseline), promises.stop_token_ids
    stop_word = baseline.forced_words.get(stop_tokens[0], "") if len(stop_tokens) == 1 else ""
    is_unasked = bool(mark) and json.dumps(mark[:BANGS], ensure_ascii=False)[1:-1] not in request
    is_free = not promises.logit_bias and not promises.ignore_eos
    match example.symptom.code, example.symptom.cause:
        case "cross-talk", "marker":
            markers = {mark, *markers_in(json.dumps([each.body for each in steps]))}
            foreign = sorted(each for each in markers if each not in request)
            return _holds(foreign) if foreign else None
        case "cross-talk", "bias" if _is_foreign_word(mark, step, baseline):
            return _holds([mark])
        case "cross-talk", "unforced" if token:
            return _rule(_HAS_TEXT, ("all text", "does not match", rf"\A(?:\s*{re.escape(token)})*\s*\Z"))
        case "degenerate", "bangs" | "exclaims" if is_unasked:
            return _holds([mark[:BANGS]])
        case "degenerate", "loop" if is_unasked and is_free:
            return _holds([mark])
        case "degenerate", "blanks" if is_free:
            return _rule(_HAS_TEXT, ("all text", "matches", rf"\s{{{SHORT_LOOP_TIMES}}}\Z"))
        case "degenerate", "empty" if is_free and not (promises.stops or promises.stop_token_ids):
            return _rule(_UNCUT, ("all text", "==", ""), ("finish", "==", "stop"))
        case "markup-leak", _ if is_unasked and not promises.ignore_eos:
            return _rule(_UNCUT if promises.tools else _HAS_TEXT, ("content", "matches", re.escape(mark)))
        case "bad-encoding", _ if "\ufffd" not in request:
            return _rule(_HAS_TEXT, ("all text", "matches", "\ufffd[^\ufffd]"))
        case "runaway", "stop" if promises.stops and not (promises.min_tokens or promises.echo):
            stops = "|".join(map(re.escape, promises.stops))
            return _rule(_HAS_TEXT, ("content", "matches", f"(?s)(?:{stops}).{{{STOP_OVERHANG + 1}}}"))
        case "runaway", "stop-token" if stop_word and stop_word in mark and not promises.ignore_eos:
            return _rule(_NO_ERROR, ("all text", "matches", re.escape(mark)))
        case "runaway", "json" if promises.json and not promises.ignore_eos:
            given: list[Condition] = [*_FINISHED, ("content", "as JSON is", ["one value", "a value and more"])]
            if mark.strip():
                return _rule(given, ("content", "as JSON is", ["a value and more"]))
            return _rule(given, ("content", "matches", rf"\s{{{TRAILING_BLANKS}}}\Z"))
        case "bad-json", _ if not (promises.stops or promises.stop_token_ids):
            return _structure_rule(example, step)
    return None


def _structure_rule(example: Example, step: Op) -> Rule | None:
    promises, cause = promises_of(step), example.symptom.cause
    no_call: Condition = ("call", "==", None)
    if cause == "not-json" and promises.json:
        if example.exchange.reply.first.finish == "length":
            # A limit excuses JSON that breaks off, but not a text that does not even start like JSON.
            return _rule(_HAS_TEXT, no_call, ("content", "matches", r'\A\s*[^\s{\["\dtfn-]'))
        return _rule([*_UNCUT, no_call], ("content", "as JSON is", ["broken", "empty"]))
    if cause in ("schema", "keyword") and promises.schema:
        return _rule([*_UNCUT, no_call], ("content", "breaks the schema", promises.schema))
    if promises.constraint and cause == promises.constraint.kind:
        pattern = rf"\A\s*(?:{promises.constraint.pattern})\s*\Z"
        try:
            re.compile(pattern)
        except re.error:
            return None  # The server's regex dialect may have more than Python's.
        return _rule(_UNCUT, ("content", "does not match", pattern))
    return None


def _call_rule(example: Example, step: Op, baseline: Baseline) -> Rule | None:
    promises, cause, calls = promises_of(step), example.symptom.cause, example.exchange.reply.first.calls
    if not promises.tools or promises.stops or promises.stop_token_ids:
        return None
    has_call: list[Condition] = [*_UNCUT, ("call", "!=", None)]
    if cause == "missing":
        is_forced = promises.tool_choice in ("named", "required")
        announced: list[Condition] = [] if is_forced else [("finish", "==", "tool_calls")]
        return _rule(_UNCUT, ("call", "==", None), *announced)
    if cause == "name":
        names = [promises.named_tool] if promises.named_tool else [tool.name for tool in promises.tools]
        return _rule(has_call, ("call", "is none of", names))
    if cause == "cut" and calls and leading_value(calls[-1].arguments) is None:
        # A fixed server ends the same cut call with `length`, so that ending counts as a pass here.
        return _rule(_FINISHED, ("finish", "!=", "length"), ("arguments", "as JSON is", ["broken", "empty"]))
    if cause == "empty" and calls and all(call.arguments.strip() for call in calls):
        # A model may write `{}` itself, but not in this many tokens.
        most = sum(most_call_tokens(call, baseline) for call in calls)
        exempt = [tool.name for tool in promises.tools if not tool.parameters.get("required")]
        is_bare: Condition = ("arguments", "matches", r"\A\s*\{\s*\}\s*\Z")
        return _rule([*has_call, *_COUNTED], ("call", "is none of", exempt), is_bare, ("tokens", ">", most))
    if cause == "no-arguments":
        return _rule(has_call, ("arguments", "as JSON is", ["empty"]))
    if form := {"empty": "empty", "not-json": "broken", "merged": "a value and more"}.get(cause):
        # A tool that takes nothing may rightly get no arguments.
        exempt = [tool.name for tool in promises.tools if cause == "empty" and not tool.parameters.get("required")]
        return _rule(has_call, ("call", "is none of", exempt), ("arguments", "as JSON is", [form]))
    schemas = {tool.name: tool.parameters for tool in promises.tools}
    for call in calls:
        if call.name in schemas and standalone.TESTS["breaks the schema"](call.arguments, schemas[call.name]):
            fault: list[Condition] = [("call", "==", call.name), ("arguments", "breaks the schema", schemas[call.name])]
            return _rule(_FINISHED if cause == "cut" else has_call, ("finish", "!=", "length"), *fault)
    return None


def _expect_rule(example: Example, step: Op) -> Rule | None:
    expect, cause, status = step.expect, example.symptom.cause, example.exchange.row.status
    fact = "arguments" if promises_of(step).tool_choice in ("named", "required") else "content"
    cause = cause.partition(" ")[0]  # The workload's name follows the key.
    if cause == "expect.status" and expect.status not in (None, status):
        return _rule([("status", ">", 0)], ("status", "==", status))
    if cause == "expect.finish_reason" and expect.finish_reason is not None:
        return _rule(_FINISHED, ("finish", "!=", expect.finish_reason))
    if cause == "expect.contains" and expect.contains is not None:
        return _rule(_FINISHED, (fact, "does not match", re.escape(expect.contains)))
    if cause == "expect.not_contains" and expect.not_contains:
        return _rule(_FINISHED, ("all text", "matches", re.escape(expect.not_contains)))
    if cause == "expect.tool" and expect.tool:
        return _rule(_UNCUT, ("calls", "has no call of", expect.tool))
    if cause == "expect.arguments" and expect.arguments is not None:
        return _rule([*_UNCUT, ("call", "!=", None)], ("arguments", "breaks the schema", expect.arguments))
    if cause == "expect.regex" and expect.regex is not None:
        return _rule(_FINISHED, (fact, "does not match", expect.regex))
    if cause == "expect.schema" and expect.schema is not None:
        return _rule([*_FINISHED, (fact, "as JSON is", ["one value"])], (fact, "breaks the schema", expect.schema))
    return None


def _end_rule(example: Example, step: Op) -> Rule | None:
    promises, cause = promises_of(step), example.symptom.cause
    if cause in script_readers.FLAWS and step.api == example.exchange.op.api and promises.streamed:
        return _rule(_FINISHED if cause == "no-terminal" else _NO_ERROR, ("flaws", "matches", rf"(^| ){cause}( |$)"))
    if step.leave:
        return None
    if cause == causes.HIDDEN_CUT and promises.max_tokens:
        return _rule([*_COUNTED, ("tokens", "==", promises.max_tokens)], ("finish", "!=", "length"))
    match example.symptom.code, cause:
        case ("stream-cut", "cut" | "loop") | ("protocol", "call-unfinished" | "no-choices"):
            return _rule([("error", "==", ""), ("silent", "==", False)], ("finish", "==", ""))
        case "protocol", "index" | "choice-unfinished":
            return _rule(_FINISHED, ("finished choices", "!=", list(range(promises.choices))))
        case "protocol", "finish":
            return _rule(_FINISHED, ("finish", "==", example.exchange.reply.first.finish))
        case "protocol", "no-done" if promises.streamed:
            return _rule(_FINISHED, ("got [DONE]", "==", False))
    return None


def _overrun_rule(example: Example, limit: int, baseline: Baseline) -> Rule:
    """Where a healthy reply's count may pass the limit by its reasoning, only the answer is held to it."""
    allowed = limit + LIMIT_SLACK
    if "limits-answer-only" not in baseline.habits and "thinks-unseen" not in baseline.habits:
        return _rule(_COUNTED, ("shown tokens", ">", allowed))
    by_count = _rule(_COUNTED, ("answer tokens", ">", allowed + MARKUP_TOKENS))
    usage = example.exchange.reply.usage
    is_reasoning_known = "thinks-unseen" not in baseline.habits or (usage and usage.reasoning_tokens)
    if is_reasoning_known and standalone.shows_fault(_as_script_reads(example.exchange), by_count):
        return by_count
    return _rule(_FINISHED, ("answer words", ">", allowed + SPARE_WORDS))


def _count_rule(example: Example, step: Op, baseline: Baseline) -> Rule | None:
    promises, limit = promises_of(step), promises_of(step).max_tokens
    token = re.escape(_forced_word(step, baseline))
    is_whole = promises.choices == 1 and not (promises.stops or promises.stop_token_ids or promises.echo)
    is_plain = is_whole and not (promises.ignore_eos or promises.logit_bias or promises.switches_reasoning)
    at_limit: list[Condition] = [*_COUNTED, ("finish", "==", "length")]
    match example.symptom.code, example.symptom.cause.partition(" ")[0]:
        case "runaway", "max-tokens" if limit:
            return _overrun_rule(example, limit * (promises.choices + promises.spare_choices), baseline)
        case "runaway", "endless" if limit:
            return _rule(_HAS_TEXT, ("words", ">", WORDS_PER_TOKEN * limit + SPARE_WORDS))
        case "protocol", "usage-missing" if promises.wants_usage:
            return _rule(_FINISHED, ("tokens", "==", None))
        case "protocol", "usage-sum":
            return _rule(_COUNTED, ("total beyond its parts", "<" if baseline.reasoning_tokens else "!=", 0))
        case "protocol", "early-length" if limit and promises.choices == 1:
            return _rule(_COUNTED, ("finish", "==", "length"), ("tokens", "<", limit - LIMIT_SLACK))
        case "protocol", "stop-at-limit" if limit and is_whole:
            ends_in_a_word: list[Condition] = [("tokens", "==", limit), ("last token", "matches", r"\A\s*[^\W_]+\s*\Z")]
            return _rule([*_COUNTED, *ends_in_a_word], ("finish", "==", "stop"))
        case "stream-cut", "invented-stop" if token:
            return _rule(_FINISHED, ("finish", "==", "stop"))
        case "lost-output", "part" if token and is_whole and limit:
            return _rule(at_limit, ("all text", "does not match", rf"\A(?:\s*{token}){{{limit}}}"))
        case "lost-output", "part" if is_plain and not promises.tools:
            return _rule(_COUNTED, ("tokens beyond bytes", ">", UNSEEN_AROUND_TEXT))
        case "lost-output", "all" if is_plain:
            return _rule(_COUNTED, ("all text", "==", ""), ("call", "==", None), ("shown tokens", ">", UNSEEN_TOKENS))
        # With a smaller limit than the example's, a parser may rightly hold back all that there is of the call.
        case "lost-output", "cut-call" if is_plain and promises.tools:
            long_enough: Condition = ("tokens", ">", example.exchange.row.tokens - 1)
            said = "content" if example.exchange.reply.first.reasoning else "all text"
            return _rule([*at_limit, long_enough], (said, "==", ""), ("call", "==", None))
    return None
