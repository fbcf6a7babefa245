"""Whether the text of a reply is readable. These checks hold for a part of a reply as well as for the whole."""

import re
import unicodedata

from loadchaos.apis import is_greedy_repeat, texts_of
from loadchaos.apis.think_block import INLINE_HABITS
from loadchaos.checks.reply.case import NO_TEXT, Case, Checks, Result, around
from loadchaos.checks.reply.isolation import NAN_RUN, forced_word
from loadchaos.checks.reply.structure import is_json_enforced
from loadchaos.data.exchange import Choice, clip
from loadchaos.data.finding import Confidence, Symptom
from loadchaos.data.json_values import first_flaw
from loadchaos.judge.tolerances import BANGS, SHORT_LOOP_TIMES
from loadchaos.traffic.known import COUNTING_TASK
from loadchaos.traffic.marker import markers_in

checks = Checks()

NAN_LIKE = "bangs"
"""The cause of a run that has one `!` for each token, and lasts to the end of the reply."""
_BANGS_ALONE = 8
"""A shorter run is enough when the reply holds nothing else."""
_BANGS_ASKED = 4
"""A request that holds a run of this length may lead the model to go on with it."""
_OPENING_WORDS = 3
"""Later in a reply, the noise of batching may have led two greedy replies apart."""
_LOOP_TIMES, _LOOP_CHARS = 10, 120
"""A loop repeats its unit this often and over this many characters, which a list or a table's rule rarely does."""
_LONGEST_UNIT = 40
"""In characters. A longer unit is a repeated sentence, which healthy small models write."""
_LOOP_ASKED = 3
"""A request that repeats the unit this often has invited the loop."""
_SALAD_SCRIPTS = 4
"""Random tokens draw on many alphabets at once, and an answer to an ASCII prompt on one or two."""

_EVERYDAY_SCRIPTS = {"LATIN", "HIRAGANA", "KATAKANA", "FULLWIDTH", "MODIFIER", "MATHEMATICAL"}
_MARKUP = re.compile(
    r"""
      <\|[A-Za-z][\w:]*\|?> | <[a-z_]+\|> | <｜[\w▁]+｜>?                        # special tokens, by their brackets
    | </?(?:\w+[:|_])?(?:think\w{0,7}|tool_(?:calls?|sep)|function_calls?|(?:arg|param)_(?:key|value))(?::\w+)?>
    | <(?:function|parameter)= | <(?:\w+:)?(?:invoke|function|param|parameter)\ name=
    | <(?:bos|eos|/s|start_of_turn|end_of_turn)> | ^<s>                         # Gemma, Llama 2 and Mistral
    | \[/?(?:TOOL_CALLS|ARGS|THINK|INST)\] | ◁/?think▷ | \]<\]minimax\[>\[
    """,
    re.VERBOSE,
)
"""The markers of vLLM's and SGLang's tool and reasoning parsers, and the tokens that start and end a turn."""
_CONTROL_TOKEN = re.compile(
    r"""
      <\|(?:begin_?of_?text|start_?of_?text|end_?of_?text|im_(?:start|end)|(?:start|end)_header_id|eot_id
          |bos|eos|pad|system|user|assistant|(?:START|END)_OF_TURN_TOKEN)\|>
    | <｜(?:(?:begin|end)▁of▁sentence|User|Assistant)｜>
    | <(?:seed:)?(?:bos|eos|pad)> | <(?:BOS|EOS)_TOKEN> | <(?:start|end)_of_turn> | <unused\d+> | <sop>
    | <s>(?!.*</s>)                                                             # with </s> it is HTML's strikethrough
    | \[(?:BOS|EOS|gMASK|/?INST|/?SYSTEM_PROMPT)\]
    """,
    re.VERBOSE,
)
"""The tokens that start or end a text or a turn. Unlike a call's markers, no cut can explain one."""
_READABLE = "Generated text is readable."


@checks.define("Text does not loop or turn to garbage", "degenerate", NO_TEXT, needs="part")
def _readable(case: Case) -> Result:
    if not case.texts:
        return None
    if case.promises.logit_bias:
        return _bangs_for_forced_token(case)
    symptoms = []
    for where, text, choice in case.texts:
        symptom = _garbage(case, where, text, choice)
        if symptom:
            symptoms.append(symptom)
    return symptoms


def _bangs_for_forced_token(case: Case) -> Result:
    """A bias can make any model write anything, unless it forces one known token."""
    token = forced_word(case).strip()
    if not token:
        return None
    broken = [text for _, text, _ in case.texts if NAN_RUN in text.replace(token, "")]
    return [_bangs(text, "content", NAN_LIKE, "certain") for text in broken]


def _garbage(case: Case, where: str, text: str, choice: Choice) -> Symptom | None:
    if _has_bangs(text) and not case.may_have_copied("!" * _BANGS_ASKED):
        if not _fits_nan_logits(case, text):
            return _bangs(text, where, "exclaims", "control")
        if _no_model_wrote(case, where, text, choice):
            return _bangs(text, where, NAN_LIKE, "certain")
        return _bangs(text, where, NAN_LIKE, "control")
    if case.promises.ignore_eos:
        return None  # The model writes past its own end, where any model may loop or pad.
    return _loop(case, where, text, choice) or _salad(case, where, text)


@checks.define("Multi-byte characters arrive whole", "bad-encoding", NO_TEXT, needs="part", owns_failures=True)
def _characters_whole(case: Case) -> Result:
    for where, text, _ in case.texts:
        if "\ufffd" not in text:
            continue
        if "\ufffd" not in text.rstrip("\ufffd"):
            case.excuse("cut-short")  # A limit may cut the last character in half.
        elif not case.may_have_copied("\ufffd"):
            title = "Text holds U+FFFD where a character should be"
            promise, seen = "A character that spans tokens arrives whole.", around(text, "\ufffd")
            return [Symptom("bad-encoding", "replaced", title, promise, seen, "control", where, "\ufffd")]
    return [] if case.texts else None


@checks.define(
    "Tool and reasoning markup stays out of the text",
    "markup-leak",
    "No reply held any text, apart from those under `ignore_eos`. Add a `chat` workload.",
    needs="part",
)
def _no_markup(case: Case) -> Result:
    if case.promises.ignore_eos:
        return None
    tested = False
    for where, text, choice in case.texts:
        if where == "content" and _is_cut_header(case, choice):
            title, promise = "A channel's header that was cut came as text", "Markup stays out of the text."
            return [Symptom("markup-leak", "cut-header", title, promise, repr(text), "hint", where, text)]
        if _is_parsed(case, where, choice) or _hides_control_tokens(case):
            tested = True
        if not _may_hold_markup(text):
            continue
        markers = [*_parser_markers(case, where, text, choice), *_control_tokens(case, text)]
        for marker in dict.fromkeys(markers):
            if not case.may_have_copied(marker):
                title = "Raw markup reached the text"
                promise, seen = "Tool and reasoning markers and control tokens stay out.", around(text, marker)
                return [Symptom("markup-leak", "content", title, promise, seen, "control", where, marker)]
    return [] if tested else None


def _parser_markers(case: Case, where: str, text: str, choice: Choice) -> list[str]:
    """The markers in the text that a tool parser or a reasoning parser should have taken out."""
    if where != "content" or not case.promises.templated:
        return []
    markers: list[str] = _MARKUP.findall(text)
    if markers and not _is_parsed(case, where, choice):
        case.excuse("cut-short")
        return []
    if any(map(_is_think, markers)) and _has_no_reasoning_parser(case, choice):
        case.excuse("seen-at-baseline")
        return [marker for marker in markers if not _is_think(marker)]
    return markers


def _control_tokens(case: Case, text: str) -> list[str]:
    """Those with more text after them. Some servers show the token that ended the reply."""
    tokens = [match[0] for match in _CONTROL_TOKEN.finditer(text) if text[match.end() :].strip()]
    if tokens and not _hides_control_tokens(case):
        case.excuse("request-settings")
        return []
    return tokens


def _is_cut_header(case: Case, choice: Choice) -> bool:
    if not (choice.is_bare_header and case.promises.templated) or _CONTROL_TOKEN.search(choice.content):
        return False
    return choice.finish is None or case.was_cut(choice)


def _is_parsed(case: Case, where: str, choice: Choice) -> bool:
    """A call that was cut, or is not over yet, cannot be parsed and rightly comes as text."""
    may_be_in_call = case.promises.tools and (choice.finish in (None, "length") or case.has_stops)
    return where == "content" and case.promises.templated and not may_be_in_call


def _has_no_reasoning_parser(case: Case, choice: Choice) -> bool:
    """Then a think tag that the model writes in its answer is no fault of the server's."""
    was_parsed = choice.reasoning != "" and choice.think_tags is None
    return not was_parsed and not INLINE_HABITS.isdisjoint(case.baseline.habits)


def _hides_control_tokens(case: Case) -> bool:
    """A bias may force such a token, and a least length makes a model write past its own end."""
    promises = case.promises
    return not (promises.shows_special_tokens or promises.logit_bias or promises.min_tokens or promises.echo)


def _may_hold_markup(text: str) -> bool:
    return "<" in text or "[" in text or "◁" in text


def _is_think(marker: str) -> bool:
    return "think" in marker.lower()


def markup_in(text: str) -> str:
    if not _may_hold_markup(text):
        return ""
    return next(iter(_MARKUP.findall(text)), "")


def repeated_tail(text: str, times: int, chars: int = 0) -> str:
    """The shortest unit that the text ends by repeating at least this often and over this many characters."""
    last = len(text) - 1
    earliest, at = max(0, last - min(_LONGEST_UNIT, len(text) // times)), last
    # A unit ends with the text's last character, so only the earlier places of that character need a look.
    while (at := text.rfind(text[-1:], earliest, max(0, at))) >= 0 and (size := last - at) > 0:
        if text.endswith(text[-size:] * max(times, chars // size)):
            return text[-size:]
    return ""


def _has_bangs(text: str) -> bool:
    return "!" in text and "!" * _BANGS_ALONE in text and ("!" * BANGS in text or not text.strip("! \n"))


def _fits_nan_logits(case: Case, text: str) -> bool:
    """NaN logits give one `!` for each token until the reply ends. A model has tokens with several, and moves on."""
    before, usage = text.rstrip("! \n"), case.exchange.reply.usage
    at_end, tokens = text.count("!", len(before)), usage.completion_tokens if usage else None
    return (at_end >= BANGS or not before) and (not tokens or tokens >= at_end)


def _no_model_wrote(case: Case, where: str, text: str, choice: Choice) -> bool:
    """Whether this one reply shows that its run of `!` was not sampled from sound logits."""
    if choice.scores and choice.scores.unscored >= _BANGS_ALONE:
        return True
    before = text.rstrip("! \n")
    if where == "content" and is_json_enforced(case):
        # A grammar allows `!` only inside a string.
        return first_flaw(before.lstrip()) is None and first_flaw(text.lstrip()) is not None
    if _twin_went_on(case, where, before):
        return True
    # Our own prompts ask for something else, and a model starts its answer before it can drift.
    prompt = " ".join(texts_of(case.exchange.op))
    return not before and (COUNTING_TASK in prompt or bool(markers_in(prompt)))


def _twin_went_on(case: Case, where: str, before: str) -> bool:
    """The control of one reply: the same greedy request began with the same few words, and went on in words."""
    twin = case.twin
    if twin is None or case.baseline.why_not_greedy or not is_greedy_repeat(case.exchange.op, twin.op):
        return False
    other = twin.reply.first.reasoning if where == "reasoning" else twin.reply.first.content
    if len(before.split()) > _OPENING_WORDS or not other.startswith(before):
        return False
    rest = other[len(before) :]
    return not rest.lstrip().startswith("!") and not _has_bangs(rest) and len(rest.split()) >= _OPENING_WORDS


def _bangs(text: str, where: str, cause: str, confidence: Confidence) -> Symptom:
    run, title, promise = max(re.findall("!+", text), key=len), "A reply turned into a run of `!`", _READABLE
    if cause != NAN_LIKE:
        title = "A reply holds a long run of `!`"
    elif confidence == "control":
        promise += " A model may write such a run itself. To tell, ask for `logprobs`: NaN logits have none."
    return Symptom("degenerate", cause, title, promise, around(text, run[:BANGS]), confidence, where, run[:2000])


def _loop(case: Case, where: str, text: str, choice: Choice) -> Symptom | None:
    # A loop that the model left by itself is no fault of the engine's.
    if choice.finish not in (None, "length"):
        return None
    unit = repeated_tail(text, _LOOP_TIMES, _LOOP_CHARS) or repeated_tail(text, SHORT_LOOP_TIMES)
    if not unit or (unit.strip() and case.may_have_copied(unit * _LOOP_ASKED)):
        return None
    cause, title = ("loop", "A reply loops") if unit.strip() else ("blanks", "A reply runs on in whitespace")
    seen = f"it ends by repeating {unit!r}"
    return Symptom("degenerate", cause, title, _READABLE, seen, "control", where, unit * _LOOP_TIMES)


def _salad(case: Case, where: str, text: str) -> Symptom | None:
    if text.isascii():
        return None
    scripts = {unicodedata.name(letter, "").partition(" ")[0] for letter in set(text) if letter.isalpha()}
    if len(scripts - _EVERYDAY_SCRIPTS) < _SALAD_SCRIPTS:
        return None
    if not str(case.exchange.op.body).isascii():
        case.excuse("in-the-prompt")
        return None
    title = "A reply is a jumble of scripts"
    return Symptom("degenerate", "salad", title, _READABLE, clip(text, 160), "control", where)
