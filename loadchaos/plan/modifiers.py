"""The ingredients that change a request's body or headers."""

import json
import struct
import zlib
from base64 import b64encode
from collections.abc import Callable

from loadchaos.data.op import Expect
from loadchaos.data.units import Json
from loadchaos.plan import schemas, text
from loadchaos.plan.bodies import Draft, user
from loadchaos.plan.recipe import ASSUMED_CONTEXT

COUNTING_TASK = "Count from 1 to 10, separated by commas."
FORCING_BIAS = 100
_PREFIXES = 3


def image_part(shade: int) -> Json:
    """A 32 by 32 PNG of one colour."""

    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    pixels = zlib.compress((b"\0" + bytes((shade, 90, 160)) * 32) * 32)
    header = struct.pack(">IIBBBBB", 32, 32, 8, 2, 0, 0, 0)
    png = b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", pixels) + chunk(b"IEND", b"")
    return {"type": "image_url", "image_url": {"url": "data:image/png;base64," + b64encode(png).decode()}}


def prompt_tokens(body: Json) -> int:
    """A generous guess, template included."""
    encoded = json.dumps([body.get("messages"), body.get("prompt"), body.get("tools")], ensure_ascii=False)
    wide = len(encoded.encode()) - len(encoded)
    return encoded.count(" ") + encoded.count('"') + 2 * wide + (200 if "tools" in body else 64)


def _rewrite_prompt(draft: Draft, change: Callable[[str], object]) -> None:
    messages = draft.body.get("messages")
    if isinstance(prompt := draft.body.get("prompt"), str):
        draft.body["prompt"] = change(prompt)
    elif messages and isinstance(messages[-1], dict) and isinstance(content := messages[-1].get("content"), str):
        draft.body["messages"] = [*messages[:-1], messages[-1] | {"content": change(content)}]


def _lengthen(draft: Draft, tokens: int) -> None:
    _rewrite_prompt(draft, lambda prompt: f"{prompt}\nMore notes: {text.filler(draft.rng, max(1, tokens))}")


def _context(draft: Draft) -> int:
    return draft.recipe.baseline.context or ASSUMED_CONTEXT


def _is_free(draft: Draft) -> bool:
    return draft.workload.kind == "chat"


def _long_prompt(draft: Draft) -> None:
    longest = draft.recipe.sizes.long_prompt
    _lengthen(draft, int(longest * 8 ** -draft.rng.random()))


def _context_edge(draft: Draft) -> None:
    # The guess is generous, so the prompt ends a little short of the limit and the reply runs into it.
    _lengthen(draft, _context(draft) - prompt_tokens(draft.body) + draft.rng.randint(-16, 32))


def _shared_prefix(draft: Draft) -> None:
    prefix = text.shared_prefix(draft.rng.randrange(_PREFIXES), draft.workload.prefix_tokens)
    if "messages" in draft.body:
        draft.body["messages"] = [{"role": "system", "content": prefix}, *draft.body["messages"]]


def _image(draft: Draft) -> None:
    if draft.workload.api == "chat" and "messages" in draft.body:
        _rewrite_prompt(draft, lambda prompt: [{"type": "text", "text": prompt}, image_part(draft.rng.randrange(256))])


def _cut_short(draft: Draft) -> None:
    baseline = draft.recipe.baseline
    draft.body["max_tokens"] = draft.rng.randint(2, baseline.call_tokens + 24)


def _logit_bias(draft: Draft) -> None:
    baseline = draft.recipe.baseline
    if _is_free(draft):
        # A known answer. It stays short: some servers end a stream after 30 equal tokens.
        draft.body["logit_bias"] = {str(baseline.forced_token): FORCING_BIAS}
        draft.body["max_tokens"] = min(draft.body.get("max_tokens", 24), draft.rng.randint(8, 24))
    else:
        draft.body["logit_bias"] = {str(baseline.forced_token): -FORCING_BIAS}


def _stop_string(draft: Draft) -> None:
    if _is_free(draft) and "logit_bias" not in draft.body and draft.rng.random() < 0.5:
        draft.body |= {"messages": [user(f"Ticket {draft.marker}. {COUNTING_TASK}")], "stop": ["4"]}
    else:
        # The marker is certain to come in a constrained reply; a blank or a letter, in a free one.
        draft.body["stop"] = [draft.rng.choice((" the", "e ", ". ")) if _is_free(draft) else "QX-"]


def _stop_token(draft: Draft) -> None:
    if ids := draft.recipe.stop_token_ids:
        draft.body["stop_token_ids"] = ids
    else:
        token = draft.recipe.baseline.forced_token
        draft.body |= {"logit_bias": {str(token): FORCING_BIAS}, "stop_token_ids": [token]}


def _other_model(draft: Draft) -> None:
    draft.body["model"] = draft.rng.choice(draft.recipe.baseline.models or [draft.recipe.baseline.model])


def _same_id(draft: Draft) -> None:
    draft.headers["X-Request-Id"] = f"loadchaos-{draft.recipe.scope}-{draft.rng.randrange(2)}"


def _invalid(change: Callable[[Draft], object]) -> Callable[[Draft], None]:
    def apply(draft: Draft) -> None:
        change(draft)
        draft.expect = Expect(invalid=True)

    return apply


def _broken_schema(draft: Draft) -> None:
    broken = draft.rng.choice(({"type": "nonsense"}, {"$ref": "#/$defs/missing"}, {"type": "string", "pattern": "(["}))
    draft.body["response_format"] = schemas.schema_format(schemas.record({"code": broken}))


_BAD_VALUES: tuple[Json, ...] = ({"temperature": -1}, {"top_p": 7}, {"n": 0}, {"messages": []}, {"temperature": "warm"})

MODIFY: dict[str, Callable[[Draft], object]] = {
    "long-prompt": _long_prompt,
    "context-edge": _context_edge,
    "shared-prefix": _shared_prefix,
    "multibyte": lambda draft: None,  # It chooses the language, before the body is built.
    "image": _image,
    "long-output": lambda draft: draft.body.update(max_tokens=draft.recipe.sizes.long_output),
    "no-limit": lambda draft: draft.body.pop("max_tokens", None),
    "cut-short": _cut_short,
    "one-token": lambda draft: draft.body.update(max_tokens=1),
    "reasoning-end": lambda draft: draft.body.update(
        max_tokens=draft.rng.randint(1, draft.recipe.baseline.reasoning_tokens // 2 + 8)
    ),
    "ignore-eos": lambda draft: draft.body.update(ignore_eos=True),
    "logprobs": lambda draft: draft.body.update(logprobs=True, top_logprobs=draft.rng.randint(0, 3)),
    "penalties": lambda draft: draft.body.update(presence_penalty=0.5, frequency_penalty=0.5),
    "seed": lambda draft: draft.body.update(seed=draft.rng.randrange(1000)),
    "n": lambda draft: draft.body.update(n=2),
    "logit-bias": _logit_bias,
    "stop-string": _stop_string,
    "stop-token": _stop_token,
    "other-model": _other_model,
    "same-id": _same_id,
    "overlong": _invalid(lambda draft: _lengthen(draft, _context(draft) + 64)),
    "broken-schema": _invalid(_broken_schema),
    "bad-values": _invalid(lambda draft: draft.body.update(draft.rng.choice(_BAD_VALUES))),
}
