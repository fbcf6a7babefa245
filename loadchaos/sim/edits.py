"""Changes to a planned completion that both faults and variants use."""

import json

from loadchaos.sim.jobs import Sequence
from loadchaos.sim.words import HIDDEN, Token


def thinking(sequence: Sequence) -> list[Token]:
    return [token for token in sequence.completion.tokens if token.kind == "reasoning"]


def cut_call(sequence: Sequence) -> int | None:
    """The index of the first token of the tool call that max_tokens will truncate, if there is one."""
    tokens, limit = sequence.completion.tokens, sequence.params.max_tokens
    if limit >= len(tokens) or tokens[limit].kind != "arguments":
        return None
    return max((at for at in sequence.completion.calls if at < limit), default=None)


def drop_cut_call(sequence: Sequence) -> None:
    if (at := cut_call(sequence)) is not None:
        tokens = sequence.completion.tokens
        tokens[at:] = [HIDDEN] * (len(tokens) - at)


def split_last_character(text: str) -> str:
    """The text as it reads if its last byte is decoded apart from the rest."""
    data = text.encode()
    return data[:-1].decode(errors="replace") + data[-1:].decode(errors="replace")


def raw_call(name: str, arguments: str) -> str:
    return f'<tool_call>\n{{"name": {json.dumps(name)}, "arguments": {arguments}'
