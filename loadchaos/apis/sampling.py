"""How a request's body has each token picked. Servers take these fields under one name on every API."""

from typing import Any

from msgspec import Struct

from loadchaos.apis import APIS, promises_of
from loadchaos.data.op import Op

NO_REPETITION_PENALTY = {"repetition_penalty": 1}
"""A model's own settings may bring a penalty that no request shows. This turns it off."""
_TRUNCATING = ("top_p", "top_k", "min_p")
_UNDERSTOOD = frozenset({
    "model", "temperature", "seed", "n", "stop", "stop_token_ids", "logprobs", "top_logprobs", "ignore_eos", "user",
    "presence_penalty", "frequency_penalty", "repetition_penalty", "cache_salt", "cache_prompt", "store", "metadata",
    "return_token_ids", "return_input_ids_in_sglext", "return_output_ids_in_sglext", "chat_template_kwargs", "lora",
    "lora_path", "priority", "skip_special_tokens", *_TRUNCATING,
})  # fmt: skip
"""Any other field, such as a format or a budget for thinking, may rule tokens out."""


class Sampling(Struct, frozen=True):
    temperature: float | None
    """None leaves it to the server."""
    is_seeded: bool
    presence_penalty: float
    frequency_penalty: float
    is_masked: bool
    """Something may rule tokens out, or favour some, in a way that the client cannot work out."""
    is_truncated: bool
    has_repetition_penalty: bool
    has_no_hidden_penalty: bool
    """It turns off any repetition penalty that the model has by default."""

    @property
    def is_greedy(self) -> bool:
        return self.temperature == 0

    @property
    def is_penalized(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty)

    @property
    def is_repeatable(self) -> bool:
        return self.is_greedy or self.is_seeded


def sampling_of(op: Op) -> Sampling:
    body, spec = op.body, APIS[op.api]
    structural = {spec.input_field, spec.system_field, *spec.limit_fields, *spec.stream_fields}
    has_other_fields = any(field not in _UNDERSTOOD and field not in structural for field in body)
    has_repetition_penalty = body.get("repetition_penalty", 1) != 1
    return Sampling(
        temperature=_number(body.get("temperature")),
        is_seeded=type(body.get("seed")) is int and body["seed"] >= 0,
        presence_penalty=_number(body.get("presence_penalty")) or 0.0,
        frequency_penalty=_number(body.get("frequency_penalty")) or 0.0,
        is_masked=has_other_fields or promises_of(op).prompts > 1 or has_repetition_penalty,
        is_truncated=any(field in body for field in _TRUNCATING),
        has_repetition_penalty=has_repetition_penalty,
        has_no_hidden_penalty=body.get("repetition_penalty") == 1,
    )


def _number(value: Any) -> float | None:
    return float(value) if type(value) in (int, float) and abs(value) < 1e6 else None
