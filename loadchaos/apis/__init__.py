"""One module for each API. Nothing else knows the shape of a body or of a reply on the wire. No I/O."""

import json
from collections.abc import Callable
from itertools import cycle
from typing import get_args

from msgspec.structs import replace

from loadchaos.apis import chat, completions, embeddings, generate, messages, responses
from loadchaos.apis.api import ApiSpec
from loadchaos.apis.decoder import Decoder
from loadchaos.apis.fields import as_list, as_object
from loadchaos.apis.promises import Promises
from loadchaos.apis.request import Request, Turn
from loadchaos.data.exchange import Call, Choice
from loadchaos.data.op import Api, Op, WorkloadApi
from loadchaos.data.units import Json

APIS: dict[Api, ApiSpec] = {
    "chat": chat.SPEC,
    "completions": completions.SPEC,
    "messages": messages.SPEC,
    "responses": responses.SPEC,
    "embeddings": embeddings.SPEC,
    "generate": generate.SPEC,
}
FOR_WORKLOADS: dict[WorkloadApi, ApiSpec] = {api: APIS[api] for api in get_args(WorkloadApi)}
"""The others are for loadchaos's own requests, and no pasted command or log is taken for one."""
DEFAULT: Api = "chat"
"""A workload that names no API uses this one, and probes are written in it and then converted."""
CONVERSING: tuple[Api, ...] = tuple(api for api, spec in APIS.items() if spec.templated)
"""These can all express one conversation."""
STATEFUL: Api = "responses"
EMBEDDING: Api = "embeddings"
_MAX_ANSWERED_CALLS = 8
_SALT = "cache_salt"
_OPENING_CHARS = 32
_TRAFFIC = {field for spec in APIS.values() for field in (spec.input_field, spec.system_field, *spec.schema_fields)}
REQUEST_FIELDS = frozenset(
    {*_TRAFFIC, *(field for spec in APIS.values() for field in (*spec.limit_fields, *spec.stream_fields))}
    | {"model", "temperature", "top_p", "top_k", "min_p", "n", "seed", "stop", "stop_sequences", "stop_token_ids"}
    | {"presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias", "logprobs", "top_logprobs"}
    | {"tool_choice", "parallel_tool_calls", "reasoning", "reasoning_effort", "thinking", "chat_template_kwargs"}
    | {"ignore_eos", "min_tokens", "structured_outputs", "guided_json", "guided_regex", "guided_choice", "grammar"}
    | {"encoding_format", "dimensions"}
)
"""The fields of a log's record that belong to its request."""
_OF_A_REMOTE_TOOL = ("server_url", "authorization", "headers")


def path_of(api: Api) -> str:
    return APIS[api].path


def api_of(body: Json) -> WorkloadApi | None:
    """The API that a user's body is written for; None if it holds no prompt."""
    fitting = [api for api, spec in FOR_WORKLOADS.items() if spec.input_field in body]
    by_own_fields = [api for api in fitting if any(field in body for field in APIS[api].own_fields)]
    return next(iter(by_own_fields + fitting), None)


def api_at(path: str) -> Api | None:
    """The API that a URL or a path belongs to."""
    return next((api for api, spec in FOR_WORKLOADS.items() if path.endswith(spec.path.removeprefix("/v1"))), None)


def headers_for(api: Api, given: dict[str, str]) -> dict[str, str]:
    """The given headers, with those that the API needs where they are not among them."""
    spec = APIS[api]
    if not (spec.headers or spec.key_header):
        return given
    named, wanted = {name.lower(): value for name, value in given.items()}, dict(spec.headers)
    scheme, _, key = named.get("authorization", "").partition(" ")
    if spec.key_header and scheme.lower() == "bearer":
        wanted[spec.key_header] = key
    return {name: value for name, value in wanted.items() if name not in named} | given


def settings_in(body: Json) -> Json:
    """A body of any API without its prompts and schemas. How to log in to a remote tool stays in it."""
    logins = [{field: as_object(tool).get(field) for field in _OF_A_REMOTE_TOOL} for tool in as_list(body.get("tools"))]
    return {field: value for field, value in body.items() if field not in _TRAFFIC} | {"tools": logins}


def converted(op: Op, api: Api) -> Op:
    """An op that is written in the default API, in this one. Any other op stays as it is."""
    if op.api != DEFAULT or api == DEFAULT:
        return op
    request, spec = chat.request_in(op.body), APIS[api]
    request.max_tokens = request.max_tokens and max(request.max_tokens, spec.least_limit)
    return replace(op, body=spec.encode(request, {}), api=api)


def taken_to(body: Json, api: Api) -> tuple[Op, list[Turn] | None]:
    """A user's body as an op of this API, and the turns to write over it.

    A chat body is converted if it cannot be meant for this API, or is a bare conversation such as a file gives.
    """
    spec, written_for = APIS[api], api_of(body) or api
    is_foreign = spec.input_field not in body or body.keys() == {APIS[DEFAULT].input_field}
    if written_for == DEFAULT and is_foreign and not spec.features_of:
        op = converted(Op(body), api)
        return op, turns_of(op) or None
    source = api if spec.input_field in body else written_for
    return Op(body, api=api), APIS[source].turns(body) or None


def encode(request: Request, api: Api = "chat") -> Op:
    return Op(APIS[api].encode(request, {}), api=api)


def promises_of(op: Op) -> Promises:
    return APIS[op.api].promises(op.body)


def decoder_for(api: Api, *, streamed: bool, token_limit: int, status: int = 200) -> Decoder:
    return APIS[api].decoder(streamed=streamed, token_limit=token_limit, status=status)


def changed(op: Op, changes: Request) -> Op:
    """The op with the fields that `changes` sets written over its body. The rest of the body stays as it is."""
    return replace(op, body=APIS[op.api].encode(changes, op.body))


def with_model(op: Op, model: str) -> Op:
    """An empty name removes the model."""
    return changed(op, Request(model=model))


def with_limit(op: Op, max_tokens: int | None) -> Op:
    """The limit stays in the field that the body uses for it."""
    field = next((field for field in APIS[op.api].limit_fields if field in op.body), "")
    return with_limit_field(changed(op, Request(max_tokens=max_tokens or 0)), field)


def is_greedy_repeat(op: Op, earlier: Op) -> bool:
    """Whether both ask for the same tokens at temperature 0. They may differ in their limit and their streaming."""
    spec = APIS[op.api]
    aside = dict.fromkeys((*spec.limit_fields, *spec.stream_fields))
    return op.api == earlier.api and op.body.get("temperature") == 0 and op.body | aside == earlier.body | aside


def other_limit_fields(api: Api) -> tuple[str, ...]:
    """The fields that a server may want in place of the one that `encode` writes the token limit to."""
    return APIS[api].limit_fields[1:]


def with_limit_field(op: Op, field: str) -> Op:
    """The op with its token limit moved to this field, if its API has that field."""
    usual, *others = APIS[op.api].limit_fields
    if field not in others or usual not in op.body:
        return op
    body = {key: value for key, value in op.body.items() if key != usual}
    return replace(op, body=body | {field: op.body[usual]})


def with_streaming(op: Op, streamed: bool, *, wants_usage: bool = True) -> Op:
    return changed(op, Request(streamed=streamed, wants_usage=wants_usage))


def with_extra(op: Op, *extras: Json) -> Op:
    """The op with a user's extra fields laid over its body. Objects merge, and null removes a field."""
    return replace(op, body=merged(op.body, *extras)) if any(extras) else op


def with_defaults(op: Op, model: str, extra: Json) -> Op:
    """The op with this model and these extra fields, where its body has none of its own."""
    return replace(op, body=merged(encode(Request(model=model), op.api).body, extra) | op.body)


def reasoning_switch(body: Json) -> Json:
    """Servers take these fields under the same names on every API that has them."""
    return chat.reasoning_switch(body)


def with_salt_suffix(op: Op, suffix: str) -> Op:
    """The op with another prefix cache, if it names one. Ops that shared a salt share the new one."""
    salt = op.body.get(_SALT)
    return replace(op, body=op.body | {_SALT: salt + suffix}) if suffix and isinstance(salt, str) else op


def share_a_cache(one: Op, other: Op) -> bool:
    """Whether one may read what the other left in the prefix cache: they have one salt, or none and one opening."""
    if _SALT in one.body or _SALT in other.body:
        return one.body.get(_SALT) == other.body.get(_SALT)
    first, second = ("".join(texts_of(each)[:1])[:_OPENING_CHARS] for each in (one, other))
    return first == second


def merged(body: Json, *extras: Json) -> Json:
    """The body with each set of extra fields laid over it. Objects merge, and null removes a field."""
    for extra in filter(None, extras):
        body = dict(body)
        for key, value in extra.items():
            if value is None:
                body.pop(key, None)
            elif isinstance(value, dict) and isinstance(body.get(key), dict):
                body[key] = merged(body[key], value)
            else:
                body[key] = value
    return body


def turns_of(op: Op) -> list[Turn]:
    return APIS[op.api].turns(op.body)


def texts_of(op: Op) -> list[str]:
    """The texts of the conversation."""
    return [text for turn in turns_of(op) for text in turn.texts]


def map_texts(op: Op, change: Callable[[str], str]) -> Op:
    turns = [turn.map_texts(change) for turn in turns_of(op)]
    return changed(op, Request(turns=turns or None))


def halved(op: Op) -> Op:
    """The op with about half of its prompt: the first half of each text, and every other one of its media."""
    turns, keeps_media = [], cycle((True, False))
    for turn in turns_of(op):
        if turn.media:
            kept = tuple(part for part in turn.parts if not part.is_media or next(keeps_media))
            turn = replace(turn, content=kept or turn.content)
        turns.append(turn.map_texts(lambda text: text[: len(text) // 2 + 1]))
    return changed(op, Request(turns=turns or None))


def anonymized(op: Op, reword: Callable[[str], str], image: str) -> Op:
    """The op with every text that a person wrote reworded, and all its media replaced: images by this URL."""
    return replace(op, body=APIS[op.api].anonymized(op.body, reword, image))


def whole_calls(choice: Choice) -> list[Call]:
    """The calls that can be sent back in a later turn."""
    return [
        Call(call.id or f"call{number:05}", call.name, call.arguments)
        for number, call in enumerate(choice.calls[:_MAX_ANSWERED_CALLS])
        if call.name and _is_object(call.arguments)
    ]


def _is_object(arguments: str) -> bool:
    try:
        return isinstance(json.loads(arguments), dict)
    except (ValueError, RecursionError):
        return False


def prompt_tokens(op: Op) -> int:
    """A generous guess at the room that the prompt's words, template and tools take in the context.

    It sizes the prompts that we write, whose words are a token each. To know how long any request takes, use `cost_of`.
    """
    body, spec = op.body, APIS[op.api]
    system = [body[spec.system_field]] if spec.system_field in body else []
    encoded = json.dumps([body.get(spec.input_field), body.get("tools"), *system], ensure_ascii=False)
    wide = len(encoded.encode()) - len(encoded)
    return encoded.count(" ") + encoded.count('"') + 2 * wide + (201 if "tools" in body else 65)
