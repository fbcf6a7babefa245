"""The "model": it decides a whole answer up front, and the engine plays it back token by token."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, repeat
from random import Random
from typing import Any

from loadchaos.sim import words
from loadchaos.sim.patterns import from_regex
from loadchaos.sim.request import Ask, Tool
from loadchaos.sim.schemas import Sampler
from loadchaos.sim.words import Token

_COUNT = re.compile(r"\bcount\w* (?:\w+ )?from (\d{1,9}) (?:up )?to (\d{1,9})", re.IGNORECASE)
_NO_CALL = re.compile(
    r"\b(?:do not|don't|never|without|no need to) (?:call|us[ei]|invok)|\b(?:no|without(?: any| a)?) (?:tool|function)",
    re.IGNORECASE,
)
_SEVERAL = re.compile(r"\b(?:both|each|parallel|twice|two|three)\b", re.IGNORECASE)
_ANY_OBJECT = {
    "properties": {
        "topic": {"type": "string"},
        "count": {"type": "integer"},
        "tags": {"items": {"type": "string"}},
        "done": {"type": "boolean"},
    }
}


@dataclass
class Script:
    tokens: list[Token]  # what the model says before it wants to end
    tail: Iterator[Token] | None = None  # what it says while it may not end; None if a grammar leaves it nothing
    endless: bool = False  # it never wants to end

    @property
    def calls(self) -> list[int]:
        """Where each tool call starts."""
        return [at for at, token in enumerate(self.tokens) if token.kind == "call"]


def answer(ask: Ask, rng: Random) -> Script:
    wide = not ask.prompt.isascii()
    if ask.tool_choice in ("required", "named"):
        return _calls(ask, rng, wide)
    if ask.wants_json:
        return _json(ask, rng, wide)
    if ask.regex is not None:
        return Script(words.split(from_regex(ask.regex, rng)))
    if ask.forced is not None:
        # A stop token is masked until min_tokens, whatever its bias.
        masked = ask.min_tokens if ask.forced in ask.stop_ids else 0
        return Script(list(islice(words.prose(rng, wide), masked)), repeat(words.word(ask.forced)), endless=True)
    if ask.tool_choice == "auto" and not ask.after_tool and not _NO_CALL.search(ask.question) and rng.random() < 0.9:
        return _calls(ask, rng, wide)
    return text(ask, rng)


def text(ask: Ask, rng: Random) -> Script:
    tail = words.prose(rng, not ask.prompt.isascii())
    if counting := _COUNT.search(ask.question):
        numbers = range(int(counting[1]), int(counting[2]) + 1)[: ask.max_tokens]
        return Script(words.split(", ".join(map(str, numbers))), tail)
    tokens = list(islice(tail, rng.randint(30, 170)))
    while tokens[-1].text != ".":
        tokens.append(next(tail))
    if rng.random() < 0.2 and (said := ask.question[:2000].split()):
        start, at = rng.randrange(len(said)), rng.randint(5, 20)
        tokens[at:at] = words.split(" " + " ".join(said[start : start + 4]))[:12]
    tokens[0] = Token(tokens[0].text.lstrip())
    return Script([token for token in tokens if token.id not in ask.banned], tail)


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _json(ask: Ask, rng: Random, wide: bool) -> Script:
    sampler = Sampler(_ANY_OBJECT if ask.schema is None else ask.schema, rng, wide)
    document = _dump(sampler.sample())
    padding = repeat(Token(" "))
    if ask.forced is not None and ask.forced in ask.stop_ids and sampler.free and not ask.min_tokens:
        # Inside a free string the grammar allows any word, so the bias gets its way there.
        before, found, after = document.partition(_dump(sampler.free[0]))
        if found:
            return Script([*words.split(before + '"'), words.word(ask.forced), *words.split('"' + after)], padding)
    return Script(words.split(document), padding)


def _calls(ask: Ask, rng: Random, wide: bool) -> Script:
    question = ask.question[-2000:].lower()
    ranked = sorted(ask.tools, key=lambda tool: -_relevance(tool, question))
    chosen = [ask.named or ranked[0]]
    if ask.parallel and not ask.named:
        mentioned = [tool for tool in ranked if tool.name.lower() in question]
        if len(mentioned) > 1:
            chosen = mentioned[:4]
        elif _SEVERAL.search(question) or rng.random() < 0.15:
            chosen.append(ranked[1] if len(ranked) > 1 else ranked[0])
    tokens: list[Token] = []
    if ask.tool_choice == "auto" and rng.random() < (0.5 if wide else 0.1):
        tokens += islice(words.prose(rng, wide), 5)
    for tool in chosen:
        tokens.append(Token("", "call", name=tool.name))
        tokens += words.split(_dump(Sampler(tool.parameters, rng, wide).sample()), "arguments")
    return Script(tokens, repeat(Token(" ", "arguments")))


def _relevance(tool: Tool, question: str) -> int:
    terms = set(re.findall(r"[a-z]{4,}", f"{tool.name} {tool.description[:200]}".lower()))
    return 100 * (tool.name.lower() in question) + sum(term in question for term in terms)
