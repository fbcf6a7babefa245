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
from loadchaos.sim.request import Params, Tool
from loadchaos.sim.schemas import Sampler
from loadchaos.sim.words import Token

_COUNT = re.compile(r"\bcount\w* (?:\w+ )?from (\d{1,9}) (?:up )?to (\d{1,9})", re.IGNORECASE)
_ASKED_CODE = re.compile(r"\b(\w+) code\b(?! is \w)")
_TRIVIAL_WORDS = 6
_REPEAT = "Repeat exactly this:"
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
class Completion:
    """The output that the model has planned for one sequence."""

    tokens: list[Token]
    """The tokens before the end-of-sequence token."""
    tail: Iterator[Token] | None = None
    """The tokens that follow when ignore_eos or min_tokens forbids the end. It is None if a grammar allows no more."""
    endless: bool = False
    """The model never gives an end-of-sequence token, and goes on with `tail`."""

    @property
    def calls(self) -> list[int]:
        """The index of the first token of each tool call."""
        return [at for at, token in enumerate(self.tokens) if token.kind == "call"]


def answer(params: Params, rng: Random) -> Completion:
    multibyte = not params.prompt.isascii()
    if params.tool_choice in ("required", "named"):
        return _calls(params, rng, multibyte)
    if params.wants_json:
        return _json(params, rng, multibyte)
    if params.regex is not None:
        return Completion(words.split(from_regex(params.regex, rng)))
    if params.forced is not None:
        # A stop token is masked until min_tokens, whatever its bias.
        masked = params.min_tokens if params.forced in params.stop_ids else 0
        return Completion(
            list(islice(words.prose(rng, multibyte), masked)), repeat(words.word(params.forced)), endless=True
        )
    if (
        params.tool_choice == "auto"
        and not params.after_tool
        and not _NO_CALL.search(params.question)
        and rng.random() < 0.9
    ):
        return _calls(params, rng, multibyte)
    return text(params, rng)


def text(params: Params, rng: Random) -> Completion:
    tail = words.prose(rng, not params.prompt.isascii())
    if counting := _COUNT.search(params.question):
        numbers = range(int(counting[1]), int(counting[2]) + 1)[: params.max_tokens]
        return Completion(words.split(", ".join(map(str, numbers))), tail)
    if _REPEAT in params.question:
        return Completion(words.split(params.question.partition(_REPEAT)[2].strip()), tail)
    if recalled := _recall(params):
        return Completion(recalled, tail)
    tokens = list(islice(tail, rng.randint(30, 170)))
    while tokens[-1].text != ".":
        tokens.append(next(tail))
    if rng.random() < 0.2 and (said := params.question[:2000].split()):
        start, at = rng.randrange(len(said)), rng.randint(5, 20)
        tokens[at:at] = words.split(" " + " ".join(said[start : start + 4]))[:12]
    tokens[0] = tokens[0]._replace(text=tokens[0].text.lstrip())
    return Completion([token for token in tokens if token.id not in params.banned], tail)


def is_trivial(params: Params) -> bool:
    """Whether a model that decides when to think would answer at once."""
    return bool(_COUNT.search(params.question)) or params.prompt.count(" ") < _TRIVIAL_WORDS


def _recall(params: Params) -> list[Token]:
    """A sentence for each code that the end of the question asks for and the prompt states."""
    tokens: list[Token] = []
    for name in dict.fromkeys(_ASKED_CODE.findall(params.question[-400:])):
        statement = f" {name} code is"
        if stated := re.findall(re.escape(statement) + r"( \w+)", params.prompt):
            tokens += words.split((" The" if tokens else "The") + statement, certainty="likely")
            tokens += [*words.split(stated[-1], certainty="fact"), Token(".")]
    return tokens


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _json(params: Params, rng: Random, multibyte: bool) -> Completion:
    sampler = Sampler(_ANY_OBJECT if params.schema is None else params.schema, rng, multibyte)
    document = _dump(sampler.sample())
    padding = repeat(Token(" "))
    if params.forced is not None and params.forced in params.stop_ids and sampler.free and not params.min_tokens:
        # Inside a free string the grammar allows any word, so the biased token is sampled there.
        before, found, after = document.partition(_dump(sampler.free[0]))
        if found:
            return Completion(
                [*words.split(before + '"'), words.word(params.forced), *words.split('"' + after)], padding
            )
    return Completion(words.split(document), padding)


def _calls(params: Params, rng: Random, multibyte: bool) -> Completion:
    question = params.question[-2000:].lower()
    ranked = sorted(params.tools, key=lambda tool: -_relevance(tool, question))
    chosen = [params.named or ranked[0]]
    if params.parallel and not params.named:
        mentioned = [tool for tool in ranked if tool.name.lower() in question]
        if len(mentioned) > 1:
            chosen = mentioned[:4]
        elif _SEVERAL.search(question) or rng.random() < 0.15:
            chosen.append(ranked[1] if len(ranked) > 1 else ranked[0])
    tokens: list[Token] = []
    if params.tool_choice == "auto" and rng.random() < (0.5 if multibyte else 0.1):
        tokens += islice(words.prose(rng, multibyte), 5)
    for tool in chosen:
        tokens.append(Token("", "call", name=tool.name))
        tokens += words.split(_dump(Sampler(tool.parameters, rng, multibyte).sample()), "arguments")
    return Completion(tokens, repeat(Token(" ", "arguments")))


def _relevance(tool: Tool, question: str) -> int:
    terms = set(re.findall(r"[a-z]{4,}", f"{tool.name} {tool.description[:200]}".lower()))
    return 100 * (tool.name.lower() in question) + sum(term in question for term in terms)
