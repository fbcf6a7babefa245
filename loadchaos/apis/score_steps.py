"""A script's step that scores the reply of another: how its body is completed, and how the standalone script reads it.

That script holds a copy of this, so only Python 3.9 and its standard library may be used.
"""

from __future__ import annotations

from typing import Any, NamedTuple

SCORING_APIS = ("completions", "generate", "chat")
"""The first two take a reply as token ids, and chat takes it as the start of an assistant's turn."""
_FILLED_IN = ("prompt", "input_ids", "logprob_start_len", "messages")


class Scorable(NamedTuple):
    """A request and its reply."""

    body: dict[str, Any]
    prompt_tokens: int
    prompt_ids: list[int]
    token_ids: list[int]
    text: str
    """Empty unless the reply has only content."""


def without_prompt(body: dict[str, Any]) -> dict[str, Any]:
    return {field: value for field, value in body.items() if field not in _FILLED_IN}


def with_prompt(body: dict[str, Any], api: str, of: Scorable) -> tuple[dict[str, Any], int] | None:
    """The body, and the position in its prompt at which the reply starts. None if the reply cannot be scored so."""
    if api == "chat":
        if not (of.text.strip() and of.prompt_tokens and isinstance(of.body.get("messages"), list)):
            return None
        return body | {"messages": [*of.body["messages"], {"role": "assistant", "content": of.text}]}, of.prompt_tokens
    if not (of.prompt_ids and of.token_ids):
        return None
    ids, start = of.prompt_ids + of.token_ids, len(of.prompt_ids)
    if api == "completions":
        return body | {"prompt": ids}, start
    # The cache is read up to the first position that is asked for, so only a salt lets that be a late one.
    return body | {"input_ids": ids, "logprob_start_len": start - 1 if "cache_salt" in body else 0}, start


def ids_in(documents: list[dict[str, Any]]) -> tuple[list[int], list[int]]:
    """The ids of the prompt and of the first choice, from the events of a stream or from a whole reply."""
    prompt_ids, token_ids, apart = list[int](), list[int](), list[int]()
    for document in documents:
        choice, extension = _first_choice(document), document.get("sglext") or {}
        for found in document.get("prompt_token_ids"), choice.get("prompt_token_ids"), extension.get("input_ids"):
            prompt_ids = prompt_ids or found or []
        token_ids += choice.get("token_ids") or choice.get("response_token_ids") or []
        apart = (extension.get("output_ids") or [apart])[0]
    return prompt_ids, token_ids or apart


def scores_in(document: dict[str, Any], start: int) -> list[tuple[str, Any, list[Any]]]:
    """Each token of the prompt from this position on, with its logprob and the likeliest tokens there."""
    meta = document.get("meta_info")
    if meta:
        chosen, wanted = meta.get("input_token_logprobs") or [], meta["prompt_tokens"] - start
        tops = meta.get("input_top_logprobs") or [None] * len(chosen)
        scores = [
            (text or "", logprob, [(other[2] or "", other[0]) for other in top or ()])
            for (logprob, _, text), top in zip(chosen, tops)  # noqa: B905
        ]
        return scores[-wanted:] if 0 < wanted <= len(scores) else []
    positions = document.get("prompt_logprobs") or _first_choice(document).get("prompt_logprobs") or []
    scores = []
    for token_id, listed in list(zip(ids_in([document])[0], positions))[start:]:  # noqa: B905
        entries = {key: (each.get("decoded_token") or "", each.get("logprob")) for key, each in (listed or {}).items()}
        text, logprob = entries.get(str(token_id), ("", None))
        scores.append((text, logprob, list(entries.values())))
    return scores


def _first_choice(document: dict[str, Any]) -> dict[str, Any]:
    return next((choice for choice in document.get("choices") or [] if not choice.get("index")), {})
