"""SGLang's native API. It is used only to score a reply, and so takes token ids and is never streamed."""

from dataclasses import replace
from typing import Any

import msgspec
from msgspec import Struct

from loadchaos.apis import completions
from loadchaos.apis.decoder import Decoder, OpenChoice
from loadchaos.apis.errors import DECODE_ERRORS, read_refusal
from loadchaos.apis.fields import as_object, positive, put
from loadchaos.apis.promises import Promises
from loadchaos.apis.prompt_scores import native_scores
from loadchaos.apis.request import Request
from loadchaos.data.exchange import Usage, clip
from loadchaos.data.units import Json


class _Document(Struct, gc=False):
    text: str = ""
    meta_info: dict[str, Any] = {}
    error: Any = None


class GenerateDecoder(Decoder):
    def _read(self, name: str, data: bytes) -> None:
        document: _Document | None
        try:
            document = msgspec.json.decode(data, type=_Document)
        except DECODE_ERRORS:
            document = self._salvage(data, _Document)
        if document is None:
            return
        reply, meta = self._reply, document.meta_info
        if document.error:
            reply.error = read_refusal(data)
            return
        choice = self._choices[0] = OpenChoice()
        choice.content += document.text.encode()
        choice.finish = clip(str(as_object(meta.get("finish_reason")).get("type", "")), 80) or None
        prompt, generated = positive(meta.get("prompt_tokens")) or 0, positive(meta.get("completion_tokens")) or 0
        reply.usage = Usage(prompt, generated, prompt + generated)
        if self.scores_from:
            reply.prompt_scores = native_scores(meta, self.scores_from)


def encode(request: Request, base: Json) -> Json:
    body = dict(base)
    if request.model is not None:
        put(body, "model", request.model)
    if request.max_tokens:
        body["sampling_params"] = as_object(body.get("sampling_params")) | {"max_new_tokens": request.max_tokens}
    return body | request.extra


def promises(body: Json) -> Promises:
    limit = positive(as_object(body.get("sampling_params")).get("max_new_tokens"))
    return Promises(max_tokens=limit, model=str(body.get("model", "")), templated=False)


SPEC = replace(
    completions.SPEC,
    title="SGLang's native",
    path="/generate",
    input_field="input_ids",
    encode=encode,
    promises=promises,
    decoder=GenerateDecoder,
    turns=lambda body: [],
    essential_fields=("input_ids", "sampling_params", "model"),
)
