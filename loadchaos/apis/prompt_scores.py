"""The token ids in a reply, and the logprobs of a prompt's own tokens, as vLLM and SGLang write them.

Like a reply's logprobs, these are read apart from the rest: a document of another shape has none, which is no flaw.
"""

import re
from typing import Any

import msgspec
from msgspec import Raw, Struct

from loadchaos.apis.errors import DECODE_ERRORS
from loadchaos.apis.logprobs import logprob_of
from loadchaos.data.exchange import Logprob

has_prompt_ids = re.compile(rb'"(?:prompt_token|input)_ids"\s*:\s*\[').search


class _Ids(Struct, gc=False):
    input_ids: list[int] | None = None
    output_ids: list[list[int]] | None = None


class _OfPrompt(Struct, gc=False):
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: list[Raw] | None = None
    """Only the end of a long prompt is wanted, so the entries are not decoded yet."""


class _Document(_OfPrompt, gc=False):
    choices: list[_OfPrompt] | None = None
    sglext: _Ids | None = None


class _Ranked(Struct, gc=False):
    logprob: float | None = None
    rank: int | None = None
    decoded_token: str | None = None


_decode_document = msgspec.json.Decoder(_Document).decode
_decode_position = msgspec.json.Decoder(dict[int, _Ranked] | None).decode


class Extras(Struct):
    prompt_ids: list[int] = []
    output_ids: list[list[int]] = []
    """Of each choice, where they come beside the choices and not in them."""
    prompt_scores: list[Logprob] = []


def extras_in(data: bytes, scores_from: int) -> Extras:
    """With `scores_from` at 0, no scores are read."""
    try:
        document = _decode_document(data)
        if document.sglext:
            return Extras(document.sglext.input_ids or [], document.sglext.output_ids or [])
        # Chat has these beside its choices, and Completions has them in each.
        holder = next((each for each in (document, *(document.choices or ())) if each.prompt_token_ids), document)
        ids = holder.prompt_token_ids or []
        positions = zip(ids[scores_from:], (holder.prompt_logprobs or [])[scores_from:], strict=False)
        scores = [_scored(token, _decode_position(raw) or {}) for token, raw in positions] if scores_from else []
    except DECODE_ERRORS:
        return Extras()
    return Extras(ids, [], scores)


def _scored(token: int, listed: dict[int, _Ranked]) -> Logprob:
    """The prompt's own token is listed whatever its rank."""
    own = listed.get(token, _Ranked())
    ranked = sorted(listed.values(), key=lambda entry: entry.rank or 0)
    return logprob_of(
        own.decoded_token or "", own.logprob, [(each.decoded_token or "", each.logprob) for each in ranked]
    )


def native_scores(meta: Any, scores_from: int) -> list[Logprob]:
    """From SGLang's `meta_info`, whose lists end with the prompt, and whose entries are logprob, id and text."""
    try:
        wanted = meta["prompt_tokens"] - scores_from
        chosen = meta["input_token_logprobs"]
        tops = meta.get("input_top_logprobs") or [None] * len(chosen)
        if not 0 < wanted <= len(chosen):
            return []
        return [
            logprob_of(text or "", logprob, [(other[2] or "", other[0]) for other in top or ()])
            for (logprob, _, text), top in zip(chosen[-wanted:], tops[-wanted:], strict=True)
        ]
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
        return []
