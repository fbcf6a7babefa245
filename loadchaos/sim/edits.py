"""Rewrites of a script that both faults and oddities use."""

import json

from loadchaos.sim.jobs import Sequence
from loadchaos.sim.words import HIDDEN, Token


def thinking(sequence: Sequence) -> list[Token]:
    return [token for token in sequence.script.tokens if token.kind == "reasoning"]


def cut_call(sequence: Sequence) -> int | None:
    """Where the tool call starts that max_tokens is going to cut, if there is one."""
    tokens, limit = sequence.script.tokens, sequence.ask.max_tokens
    if limit >= len(tokens) or tokens[limit].kind != "arguments":
        return None
    return max((at for at in sequence.script.calls if at < limit), default=None)


def drop_cut_call(sequence: Sequence) -> None:
    if (at := cut_call(sequence)) is not None:
        tokens = sequence.script.tokens
        tokens[at:] = [HIDDEN] * (len(tokens) - at)


def raw_call(name: str, arguments: str) -> str:
    return f'<tool_call>\n{{"name": {json.dumps(name)}, "arguments": {arguments}'
