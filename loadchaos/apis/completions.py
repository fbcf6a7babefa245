"""The Completions API. It differs from Chat Completions in its prompt and in how it asks for logprobs."""

from dataclasses import replace

from msgspec import structs

from loadchaos.apis import chat
from loadchaos.apis.fields import as_list, positive
from loadchaos.apis.promises import Promises
from loadchaos.apis.request import Request, Turn
from loadchaos.data.units import Json


def encode(request: Request, base: Json) -> Json:
    """`base` may be a chat body, if the request brings the turns that take the place of its messages."""
    body = chat.with_options(request, dict(base))
    if request.turns is not None:
        body.pop("messages", None)
        ends_as_written = bool(request.turns) and isinstance(request.turns[-1].original, str)
        texts = [turn.text for turn in request.turns if turn.text is not None]
        body["prompt"] = "\n".join(texts) + ("" if ends_as_written else "\n")
    if body.get("logprobs") is True and (request.logprobs is not None or "messages" in base):
        body.pop("top_logprobs", None)
        body["logprobs"] = 1
    return body


def turns(body: Json) -> list[Turn]:
    """A prompt that is a batch, or token ids, has no turns."""
    prompt = body.get("prompt")
    return [Turn("user", prompt, original=prompt)] if isinstance(prompt, str) else []


def promises(body: Json) -> Promises:
    promised = chat.promises(body, templated=False)
    # A list with a number in it is one prompt of token ids. llama.cpp lets texts stand between them.
    items = as_list(body.get("prompt"))
    prompts = len(items) if items and all(isinstance(item, str | list) for item in items) else 1
    spare = max(0, (positive(body.get("best_of")) or 0) - promised.choices)
    return structs.replace(promised, choices=promised.choices * prompts, prompts=prompts, spare_choices=spare * prompts)


SPEC = replace(
    chat.SPEC,
    title="Completions",
    templated=False,
    features_of="chat",
    path="/v1/completions",
    input_field="prompt",
    limit_fields=("max_tokens",),
    encode=encode,
    promises=promises,
    turns=turns,
)
