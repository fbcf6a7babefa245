"""The logprobs and token ids of a reply, against its text and its usage.

Where each token has its entry, the text is held to them word for word (`spelling.py`). Some servers leave entries out,
for tokens that they hold back. The answer's ASCII letters and digits then need only be among those of the entries.
"""

import re
from collections import defaultdict
from collections.abc import Iterator

from loadchaos.apis import turns_of
from loadchaos.checks.reply.case import Case, Checks, Result, result
from loadchaos.checks.reply.isolation import forced_word
from loadchaos.checks.reply.spelling import misspelling
from loadchaos.checks.reply.usage import counted_tokens, may_take_two_passes, reasoning_tokens, visible_tokens
from loadchaos.data.exchange import Choice, Scores, clip
from loadchaos.data.finding import Confidence, Symptom
from loadchaos.judge.tolerances import LIMIT_SLACK, MARKUP_TOKENS, STOP_OVERHANG, UNSEEN_AROUND_TEXT

checks = Checks()

_ROUNDING = 1e-3
"""A certain token's logprob may be rounded to a little above 0."""
_RUN = 4
"""Where some tokens may lack a logprob, texts are compared in runs of this many letters."""
_HELD_BACK_SHARE, _HELD_BACK_RUNS = 0.25, 12
"""So many of a text's runs may be touched by a token that a server held back, and whose logprob it dropped."""
_IDS_OF_ONE_TEXT = 2
"""A word decodes alike with its leading blank and without, in some vocabularies."""

_NOT_LETTERS = re.compile(r"[^A-Za-z0-9]+")
_MAY_OPEN_MARKUP = re.compile(r"[<\[{`]")


@checks.define(
    "Logprobs are at most 0, agree with `usage`, and spell the text",
    "protocol",
    "No complete reply of the load came with logprobs. The ingredient `logprobs` asks for them.",
)
def _logprobs_fit(case: Case) -> Result:
    symptoms: list[Symptom] = []
    is_tested = False
    for choice in case.choices:
        if choice.scores:
            is_tested = True
            symptoms += _wrong_values(case, choice.scores)
            symptoms += _wrong_tokens(case, choice, choice.scores)
        elif not choice.logprobs and _misses_logprobs(case, choice):
            # The baseline saw logprobs in a whole chat reply. A server may have none in streams or on another API.
            is_sure = case.promises.templated and not case.promises.streamed
            seen = f"none, for the text {clip(choice.content, 120)!r}"
            symptoms.append(_missing("logprobs-absent", seen, "certain" if is_sure else "control"))
    return result(symptoms, tested=is_tested)


@checks.define(
    "Token ids agree with `usage` and with the text",
    "protocol",
    "No complete reply came with token ids. A `custom` body with `return_token_ids` asks for them.",
)
def _ids_fit(case: Case) -> Result:
    if not any(choice.token_ids for choice in case.choices):
        return None
    title, promise = "Token ids do not fit the reply", "There is one id for each token of the reply, and it is its own."
    objections = [
        _wrong_id_count(case),
        _wrong_prompt_id_count(case),
        *(_wrong_ids(case, choice) for choice in case.choices),
    ]
    return [Symptom("protocol", "token-ids", title, promise, seen) for seen in objections if seen]


@checks.define(
    "A reply that its limit cut does not say `stop`",
    "protocol",
    "No reply of free text with no stops ran to its `max_tokens` and came with token ids or logprobs.",
)
def _ending_fits_tokens(case: Case) -> Result:
    promises, choice, limit = case.promises, case.choices[0], case.promises.max_tokens
    # A grammar may end a reply with no end token, and some servers say `stop` for any reply to a named tool.
    if case.has_stops or promises.json or promises.constraint or promises.tools or promises.echo:
        return None
    generated = len(choice.token_ids) or (choice.scores.count if choice.scores else 0)
    if len(case.choices) > 1 or not limit or generated != limit or counted_tokens(case) != limit:
        return None
    if choice.finish != "stop" or not _ends_in_a_word(case, choice):
        return []
    title, promise = "A reply that its limit cut says `stop`", "A reply that ends at max_tokens says `length`."
    seen = f"`stop` after {limit} of {limit} tokens, the last of which is no end token: …{choice.content[-60:]!r}"
    return [Symptom("protocol", "stop-at-limit", title, promise, seen)]


def _ends_in_a_word(case: Case, choice: Choice) -> bool:
    if choice.logprobs and len(choice.logprobs) == counted_tokens(case):
        word = choice.logprobs[-1].token.strip()
        return word.isalnum() and (choice.content or choice.reasoning).rstrip().endswith(word)
    # An end token would have ended the reply the first time. A channel's end may come twice, and ends only some.
    ids = choice.token_ids
    may_pass_end = case.promises.ignore_eos or case.promises.min_tokens or case.may_think
    return bool(ids) and not may_pass_end and ids[-1] in ids[:-1]


def _letters(text: str) -> str:
    return _NOT_LETTERS.sub("", text)


def _missing(cause: str, seen: str, confidence: Confidence) -> Symptom:
    return Symptom("protocol", cause, "Tokens came without logprobs", "Each token has its logprob.", seen, confidence)


def _misses_logprobs(case: Case, choice: Choice) -> bool:
    """Whether a choice that has no logprobs should have had them."""
    promises = case.promises
    if not promises.logprobs or len(_letters(choice.content)) <= STOP_OVERHANG:
        return False
    if not case.baseline.enforces("logprobs"):
        case.excuse("seen-at-baseline")
        return False
    # A parser of calls may hold a text back to the end, and a server that hides reasoning hides its logprobs too.
    if promises.tools or promises.switches_reasoning or case.exchange.reply.drafted:
        case.excuse("hidden-tokens")
        return False
    return True


def _wrong_values(case: Case, scores: Scores) -> Iterator[Symptom]:
    if scores.highest > _ROUNDING:
        promise = "A logprob is at most 0. A server that is set to return logits breaks this too."
        yield Symptom("protocol", "logprob-positive", "A logprob is above 0", promise, f"{scores.highest:+.4g}")
    # An echoed prompt starts with a token that has no number, and a grammar or a bias may force one of probability 0.
    if scores.unscored and (case.promises.echo or case.promises.shaped or case.promises.logit_bias):
        case.excuse("request-settings")
    elif scores.unscored:
        yield _missing("logprob-null", f"{scores.unscored} of {scores.count} tokens have no number", "certain")


def _wrong_tokens(case: Case, choice: Choice, scores: Scores) -> Iterator[Symptom]:
    if case.promises.echo:
        return
    tokens = counted_tokens(case)
    # llama.cpp streams no logprobs for the tokens that it drafted, and says that it drafted some.
    confidence: Confidence = "hint" if case.promises.streamed and case.exchange.reply.drafted else "certain"
    title = "The tokens of the logprobs do not spell the text"
    if _are_complete(case, choice, scores):
        seen = misspelling(choice, scores.text, case.promises)
        promise = "The text is what the tokens spell."
        if seen and "\ufffd" in choice.content.rstrip("\ufffd") and "\ufffd" not in scores.text:
            title = "Text holds U+FFFD where its tokens spell a character"
            yield Symptom("bad-encoding", "replaced", title, promise, seen, confidence, "content", "\ufffd")
        elif seen:
            yield Symptom("protocol", "logprobs-text", title, promise, seen, confidence, "content")
    elif not _spells(case, choice, scores.text):
        promise = f"They spell {clip(choice.content, 120)!r}."
        seen = f"{scores.count} entries spell {clip(scores.text[-2 * len(choice.content) :], 160)!r}"
        yield Symptom("protocol", "logprobs-text", title, promise, seen, confidence, "content")
    elif tokens and _is_count_exact(case):
        is_surplus = scores.count > tokens + LIMIT_SLACK + reasoning_tokens(case)
        # A server that lists all the ids of a whole reply has held no token back.
        has_all_ids = len(choice.token_ids) == tokens and not case.promises.streamed and not choice.reasoning
        if is_surplus or (has_all_ids and not case.promises.tools) or scores.count < _least_entries(case, choice):
            title, promise = "The number of logprobs disagrees with usage", "There is one entry for each token."
            seen = f"{scores.count} entries, and {tokens} tokens counted"
            yield Symptom("protocol", "logprobs-count", title, promise, seen, confidence, "usage")


def _are_complete(case: Case, choice: Choice, scores: Scores) -> bool:
    """Whether there is an entry for each token that was generated."""
    if choice.token_ids:
        return scores.count == len(choice.token_ids)
    # Where reasoning may be counted apart or not at all, equal counts do not show that it has its entries.
    is_all_counted = not choice.reasoning or not (
        reasoning_tokens(case) or "limits-answer-only" in case.baseline.habits
    )
    return len(case.choices) == 1 and scores.count == counted_tokens(case) and is_all_counted and _is_count_exact(case)


def _spells(case: Case, choice: Choice, spelled: str) -> bool:
    promises = case.promises
    if not choice.reached_answer or spelled.startswith("token_id:") or (promises.streamed and promises.tools):
        return True
    text, tokens = _letters(choice.content), _letters(spelled)
    if promises.stops:
        text = text[:-STOP_OVERHANG]  # A server may drop the token in which the stop string starts.
    remaining = iter(tokens)
    if text in tokens or all(letter in remaining for letter in text):
        return True
    if not _may_hold_back(case, choice):
        return False
    runs = {tokens[at : at + _RUN] for at in range(len(tokens))}
    unspelled = sum(text[at : at + _RUN] not in runs for at in range(len(text) - _RUN + 1))
    if unspelled > _HELD_BACK_SHARE * len(text) + _HELD_BACK_RUNS:
        return False
    case.excuse("hidden-tokens")
    return True


def _may_hold_back(case: Case, choice: Choice) -> bool:
    """A token that gives no text yet may lose its logprob: half a character, or the start of markup or of a stop."""
    if not choice.content.isascii():
        return True
    return case.promises.streamed and bool(
        case.promises.stops or choice.reasoning or _MAY_OPEN_MARKUP.search(choice.content)
    )


def _is_count_exact(case: Case) -> bool:
    """A gateway that estimates a stream's usage gave the baseline's prompt two lengths."""
    at_start = case.baseline.prompt_tokens
    is_estimated = at_start.get("chat") != at_start.get("chat, not streamed", at_start.get("chat"))
    return not (case.promises.streamed and is_estimated) and not may_take_two_passes(case)


def _least_entries(case: Case, choice: Choice) -> int:
    """The tokens that were counted, less all that a server may rightly give no entry."""
    promises = case.promises
    if promises.tools or promises.json or promises.ignore_eos or promises.logit_bias:
        return 0
    if promises.streamed and _MAY_OPEN_MARKUP.search(choice.content):
        return 0
    thinking = reasoning_tokens(case) or len(choice.reasoning.encode())
    wide_bytes = len(choice.content.encode()) - len(choice.content.encode("ascii", errors="ignore"))
    blanks = len(choice.content) - len(" ".join(choice.content.split())) + choice.content.count("\n")
    return (visible_tokens(case) or 0) - thinking - wide_bytes - blanks - UNSEEN_AROUND_TEXT


def _wrong_id_count(case: Case) -> str:
    tokens, promises = counted_tokens(case), case.promises
    if not tokens or promises.echo or promises.spare_choices or not _is_count_exact(case):
        return ""
    count = sum(len(choice.token_ids) for choice in case.choices)
    if count == tokens:
        return ""
    if 0 < tokens - count <= _most_withheld_ids(case, tokens):
        case.excuse("hidden-tokens")
        return ""
    return f"{count} ids, and {tokens} tokens counted"


def _most_withheld_ids(case: Case, tokens: int) -> int:
    """A server may withhold the ids of the stop that ended a choice, and of reasoning that it hides."""
    stopped = [choice for choice in case.choices if case.has_stops and choice.finish != "length"]
    of_stops = len(stopped) * max((len(stop.encode()) for stop in case.promises.stops), default=1)
    if any(choice.reasoning for choice in case.choices):
        return of_stops
    if reasoning_tokens(case):
        return of_stops + reasoning_tokens(case) + MARKUP_TOKENS * len(case.choices)
    return tokens if "thinks-unseen" in case.baseline.habits else of_stops


def _wrong_prompt_id_count(case: Case) -> str:
    reply = case.exchange.reply
    counted = reply.usage.prompt_tokens if reply.usage else None
    if not reply.prompt_ids or not counted or len(reply.prompt_ids) == counted:
        return ""
    # Servers differ in how often they count the prompt of several choices, and may list one id for a whole picture.
    has_media = any(turn.media for turn in turns_of(case.exchange.op))
    if has_media or case.promises.choices + case.promises.spare_choices > 1 or not _is_count_exact(case):
        return ""
    return f"{len(reply.prompt_ids)} ids of the prompt, and {counted} prompt tokens counted"


def _wrong_ids(case: Case, choice: Choice) -> str:
    ids = choice.token_ids
    if not ids or case.promises.echo:
        return ""
    if min(ids) < 0:
        return f"the id {min(ids)}"
    if forced_word(case) and set(map(str, ids)) != case.promises.logit_bias.keys():
        return f"the ids {clip(str(ids), 80)}, though the token {next(iter(case.promises.logit_bias))} was forced"
    # The first and the last word may be parts of the one token that stands between them.
    if len(set(ids)) == 1 and len(ids) > 1 and len(set(choice.content.split()[1:-1])) > _IDS_OF_ONE_TEXT:
        return f"every id is {ids[0]}, for the text {clip(choice.content, 120)!r}"
    return _ids_against_logprobs(choice)


def _ids_against_logprobs(choice: Choice) -> str:
    """Within a reply, an id stands for one text, and a word has one id."""
    if choice.scores is None or choice.scores.count != len(choice.token_ids):
        return ""
    text_of: dict[int, str] = {}
    ids_of: dict[str, set[int]] = defaultdict(set)
    for token_id, entry in zip(choice.token_ids, choice.logprobs, strict=False):
        word = entry.token.strip()
        if word.startswith("token_id:") and word != f"token_id:{token_id}":
            return f"the id {token_id}, where the logprobs have {word}"
        if not (word.isascii() and word.isalnum()):
            continue
        if text_of.setdefault(token_id, word) != word:
            return f"the id {token_id} stands for {text_of[token_id]!r} and for {word!r}"
        ids_of[entry.token].add(token_id)
        if len(word) > 1 and len(ids_of[entry.token]) > _IDS_OF_ONE_TEXT:
            return f"{entry.token!r} has the ids {sorted(ids_of[entry.token])}"
    return ""
