"""Reading and writing the fields of a body. A user's body may hold anything, and a wrong type promises nothing."""

from typing import Any

from loadchaos.apis.request import Request
from loadchaos.data.units import Json


def as_object(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def positive(value: Any) -> int | None:
    return value if type(value) is int and value > 0 else None


def put(body: Json, field: str, value: object) -> None:
    """An empty value removes the field."""
    if value:
        body[field] = value
    else:
        body.pop(field, None)


def put_sampling(request: Request, body: Json, stop_field: str = "stop") -> None:
    """Writes the settings that have one name wherever a server takes them, be it by the API or as an extension."""
    for field, value in (
        ("temperature", request.temperature),
        ("top_p", request.top_p),
        ("presence_penalty", request.penalty),
        ("frequency_penalty", request.penalty),
        ("seed", request.seed),
        ("n", request.choices),
        ("logit_bias", request.logit_bias),
        (stop_field, request.stops),
        ("stop_token_ids", request.stop_token_ids),
        ("ignore_eos", request.ignore_eos),
    ):
        if value is not None:
            body[field] = value
    body.update(request.extra)


def put_format(body: Json, field: str, wanted: Json | None) -> None:
    """Sets or removes `format` in an object whose other members stay."""
    others = {key: value for key, value in as_object(body.get(field)).items() if key != "format"}
    put(body, field, others | ({"format": wanted} if wanted else {}))
