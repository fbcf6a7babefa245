"""Checks on the text of a choice. They hold for part of a reply as well as for the whole."""

import json
import re
import unicodedata
from collections.abc import Iterator

from loadchaos.data.baseline import Baseline
from loadchaos.data.exchange import Choice, clip
from loadchaos.data.finding import Symptom
from loadchaos.data.op import Op
from loadchaos.plan.marker import markers_in
from loadchaos.plan.modifiers import FORCING_BIAS

_MARKUP = re.compile(
    r"</?(?:think|mm:think|tool_call|minimax:tool_call|arg_key|arg_value)>|<(?:function|parameter)=|<invoke name="
    r"|<parameter name=|<\|(?:im_start|im_end|python_tag|eom_id|eot_id|observation|start|channel|message|constrain|end"
    r"|call|return|open|sep|close|endoftext|tool_call[a-z_]*)\|>|\[/?(?:TOOL_CALLS|ARGS|THINK)\]|<｜(?:tool▁|DSML｜)"
    r"|<\|(?:tool_call|channel)>|<(?:tool_call|channel)\|>"
)
_SHAPING_FIELDS = ("response_format", "tools", "structured_outputs", "grammar", "regex", "ebnf", "min_tokens")
_BANGS = "!" * 24
_LOOP_CHARS, _LOOP_TIMES, _LONGEST_UNIT = 120, 10, 40
_STOP_OVERHANG = 16
"""Some servers keep the token that completes a stop string."""
_READABLE = "Generated text is readable."


def check(op: Op, choice: Choice, baseline: Baseline) -> Iterator[Symptom]:
    parts = [("content", choice.content), ("reasoning", choice.reasoning)]
    parts += [(f"the arguments of {clip(call.name, 40)}", call.arguments) for call in choice.calls]
    steered = bool(op.body.get("logit_bias"))
    for where, text in parts:
        if not text:
            continue
        yield from _foreign(op, where, text, baseline)
        if not steered:
            yield from _garbage(op, where, text, choice.finish)
        if "\ufffd" in text.rstrip("\ufffd") and not _asked(op, "\ufffd"):
            yield Symptom(
                "bad-encoding", "replaced", "Text holds U+FFFD where a character should be",
                "A character that spans tokens arrives whole.", around(text, "\ufffd"), "control", where, "\ufffd",
            )  # fmt: skip
    if choice.content:
        yield from _markup(op, choice, baseline)
        yield from _past_stop(op, choice, baseline)
    if steered:
        yield from _forced(op, choice, baseline)


def around(text: str, mark: str, reach: int = 60) -> str:
    at = max(0, text.find(mark))
    return ("…" if at > reach else "") + clip(text[max(0, at - reach) :], 2 * reach + min(len(mark), reach))


def markup_in(text: str) -> str:
    return found[0] if ("<" in text or "[" in text) and (found := _MARKUP.search(text)) else ""


def repeated_tail(text: str, times: int = _LOOP_TIMES, chars: int = 0) -> str:
    """The short unit that the text ends by repeating at least this often and over this many characters."""
    tail = text[-1200:]
    for size in range(1, min(_LONGEST_UNIT, len(tail) // times) + 1):
        if tail[-1] == tail[-1 - size] and tail.endswith(tail[-size:] * max(times, chars // size)):
            return tail[-size:]
    return ""


def is_forced_token(op: Op, baseline: Baseline) -> bool:
    """Whether every token of the reply can only be the one that the baseline saw forced."""
    forcing = op.body.get("logit_bias") == {str(baseline.forced_token): FORCING_BIAS}
    shaped = any(key in _SHAPING_FIELDS or key.startswith("guided_") or key.endswith("_penalty") for key in op.body)
    return forcing and baseline.enforces("logit_bias") and not shaped


def _asked(op: Op, text: str) -> bool:
    """Whether the request itself holds this text."""
    return json.dumps(text, ensure_ascii=False)[1:-1] in json.dumps(op.body, ensure_ascii=False)


def _foreign(op: Op, where: str, text: str, baseline: Baseline) -> Iterator[Symptom]:
    for found in dict.fromkeys(markers_in(text)):
        if not _asked(op, found):
            yield Symptom(
                "cross-talk", "marker", "A reply holds another request's marker",
                "Nothing of one request reaches another's reply.", around(text, found), "certain", where, found,
            )  # fmt: skip
            return
    run = baseline.forced_text * 4
    if run and run in text and not op.body.get("logit_bias") and not _asked(op, baseline.forced_text.strip()):
        yield Symptom(
            "cross-talk", "bias", "A reply repeats the token that other requests force",
            "One request's logit_bias does not touch another.", around(text, run), "certain", where, run,
        )  # fmt: skip


def _bangs(text: str, where: str) -> Symptom:
    """Token 0 in most vocabularies, and so what logits that are all NaN give."""
    run, title = max(re.findall("!+", text), key=len), "A reply turned into a run of `!`"
    return Symptom("degenerate", "bangs", title, _READABLE, around(text, run[:24]), "certain", where, run[:2000])


def _garbage(op: Op, where: str, text: str, finish: str | None) -> Iterator[Symptom]:
    if "!!!!!!!!" in text and (_BANGS in text or not text.strip("! \n")) and not _asked(op, "!!!!"):
        yield _bangs(text, where)
    if op.body.get("ignore_eos"):
        return  # Past its end, any model may loop or pad.
    # A loop that the model left by itself is no fault of the engine's.
    unit = repeated_tail(text, chars=_LOOP_CHARS) or repeated_tail(text, times=48) if finish in (None, "length") else ""
    if unit and not (unit.strip() and _asked(op, unit * 3)):
        cause, title = ("loop", "A reply loops") if unit.strip() else ("blanks", "A reply runs on in whitespace")
        seen = f"it ends by repeating {unit!r}"
        yield Symptom("degenerate", cause, title, _READABLE, seen, "control", where, unit * _LOOP_TIMES)
    elif not text.isascii() and len(_scripts(text)) >= 4 and str(op.body).isascii():
        seen = clip(text, 160)
        yield Symptom("degenerate", "salad", "A reply is a jumble of scripts", _READABLE, seen, "control", where)


def _scripts(text: str) -> set[str]:
    names = {unicodedata.name(letter, "").partition(" ")[0] for letter in set(text) if letter.isalpha()}
    return names - {"LATIN", "HIRAGANA", "KATAKANA", "FULLWIDTH", "MODIFIER", "MATHEMATICAL"}


def _markup(op: Op, choice: Choice, baseline: Baseline) -> Iterator[Symptom]:
    # A call that was cut, or is not over yet, cannot be parsed and rightly comes as text.
    may_be_cut = choice.finish in (None, "length") or op.body.get("stop") or op.body.get("stop_token_ids")
    if op.api != "chat" or op.body.get("ignore_eos") or (op.body.get("tools") and may_be_cut):
        return
    found = markup_in(choice.content)
    if found and not ("thinks-aloud" in baseline.habits and "think" in found.lower()) and not _asked(op, found):
        yield Symptom(
            "markup-leak", "content", "Raw markup reached the text", "Tool and reasoning markers are parsed out.",
            around(choice.content, found), "control", "content", found,
        )  # fmt: skip


def _past_stop(op: Op, choice: Choice, baseline: Baseline) -> Iterator[Symptom]:
    stops = op.body.get("stop")
    if not stops or not baseline.enforces("stop") or op.body.get("min_tokens") or op.body.get("echo"):
        return
    for stop in stops if isinstance(stops, list) else [stops]:
        if isinstance(stop, str) and stop and len(choice.content.partition(stop)[2]) > _STOP_OVERHANG:
            yield Symptom(
                "runaway", "stop", "Generation went past a stop string", f"The reply ends at {stop!r}.",
                around(choice.content, stop), "certain", "content", stop,
            )  # fmt: skip


def _forced(op: Op, choice: Choice, baseline: Baseline) -> Iterator[Symptom]:
    text, token, stop_ids = choice.reasoning + choice.content, baseline.forced_text, op.body.get("stop_token_ids")
    if stop_ids == [baseline.forced_token] and baseline.enforces("stop_token_ids"):
        if token * 3 in text and not op.body.get("min_tokens") and not op.body.get("ignore_eos"):
            yield Symptom(
                "runaway", "stop-token", "Generation went past a stop token",
                f"The reply ends at token {baseline.forced_token} ({token!r}).", around(text, token), mark=token * 3,
            )  # fmt: skip
    elif is_forced_token(op, baseline) and not op.body.get("stop") and not stop_ids:
        stray = text.replace(token.strip(), "").strip()
        if "!!!" in stray:
            yield _bangs(text, "content")
        elif stray:
            yield Symptom(
                "cross-talk", "unforced", "A request lost its own sampling settings",
                f"With a logit_bias of {FORCING_BIAS}, every token is {token!r}.", clip(text, 160), mark=stray[:40],
            )  # fmt: skip
