"""Two requests that differ in one thing. Text drifts with the batch, so structure and counts are compared."""

from loadchaos.check.reply.structure import leading_value
from loadchaos.data.exchange import Exchange, clip
from loadchaos.data.finding import Symptom

_AFTER_THE_VALUE, _LONG_ANSWER = 4, 400
"""In characters."""


def compare(first: Exchange, second: Exchange) -> Symptom | None:
    if any(each.row.outcome != "completed" or each.row.flagged or not each.reply.choices for each in (first, second)):
        return None
    if first.op.streamed != second.op.streamed:
        return _both_ways(*sorted((first, second), key=lambda each: not each.op.streamed))
    one, other = first.row.prompt_tokens, second.row.prompt_tokens
    if first.op.body.get("messages") != second.op.body.get("messages"):
        if one and one == other:
            return Symptom(
                "protocol", "history", "The arguments of past tool calls do not reach the prompt",
                "Longer arguments in the history make a longer prompt.", f"{one} prompt tokens both times", "hint",
            )  # fmt: skip
    elif first.reply.first.finish == "length" and second.reply.first.finish == "stop" and _could_stop(first):
        return Symptom(
            "runaway", "pair", "A request stops without response_format and runs to its limit with it",
            "A stop token ends generation under a grammar too.", clip(first.reply.first.content, 160), "hint",
        )  # fmt: skip
    return None


def _could_stop(formatted: Exchange) -> bool:
    """A grammar masks the stop token, so a tight limit may come first."""
    text = formatted.reply.first.content
    if found := leading_value(text):
        return len(found[1]) >= _AFTER_THE_VALUE
    # A forced stop token that was allowed and ignored fills the text, which the check of text sees.
    return len(text) >= _LONG_ANSWER and "logit_bias" not in formatted.op.body


def _both_ways(streamed: Exchange, whole: Exchange) -> Symptom | None:
    counts = streamed.row.prompt_tokens, whole.row.prompt_tokens
    if all(counts) and counts[0] != counts[1]:
        return Symptom(
            "protocol", "pair-prompt", "One prompt has two lengths, streamed and not",
            "The same prompt_tokens both ways.", f"{counts[0]} streamed, {counts[1]} not", "hint", "usage",
        )  # fmt: skip
    pieces, text = streamed.reply.first.content.rstrip("\ufffd"), whole.reply.first.content
    if streamed.row.tokens == whole.row.tokens and (missing := _missing_words(pieces, text)) >= 2:
        return Symptom(
            "lost-output", "part", "A stream lacks words that the whole reply has", clip(text, 200),
            f"{missing} words fewer, for the same {whole.row.tokens} tokens: {clip(pieces, 200)}", where="content",
        )  # fmt: skip
    before = pieces.partition("\ufffd")[0]
    after = pieces[len(before) :].lstrip("\ufffd")[:6]
    # The same text on both sides of the damage shows that it is one generation, decoded in two ways.
    same_generation = text.startswith(before) and len(after) == 6 and after in text[len(before) :][:10]
    if before != pieces and "\ufffd" not in text and same_generation and not text[len(before)].isascii():
        return Symptom(
            "bad-encoding", "replaced", "A stream breaks a character that the whole reply gets right",
            f"…{text[max(0, len(before) - 30) : len(before) + 10]}", f"…{pieces[max(0, len(before) - 30) :][:40]}",
            where="content", mark="\ufffd",
        )  # fmt: skip
    return None


def _missing_words(part: str, whole: str) -> int:
    """How many words must go from the whole to leave the part; 0 if the part is another text, or a loop."""
    wanted, words = part.split(), whole.split()
    remaining = iter(words)
    is_within = len(set(wanted)) >= 8 and all(word in remaining for word in wanted)
    return len(words) - len(wanted) if is_within and len(set(words)) > len(words) / 2 else 0
