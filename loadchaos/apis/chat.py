"""The Chat Completions API."""

import re
from typing import Any

from loadchaos.apis.constraints import constraint_in
from loadchaos.apis.promises import Promises, Tool
from loadchaos.data.units import Json

_SHAPING = re.compile("response_format|tools|structured_outputs|grammar|regex|ebnf|min_tokens|guided_.*|.*_penalty")
_REASONING_SWITCH = re.compile("reasoning|thinking|chat_template_kwargs")


def _object(value: Any) -> Json:
    """A user's body may hold anything, and a value of the wrong type promises nothing."""
    return value if isinstance(value, dict) else {}


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _positive(value: Any) -> int | None:
    return value if type(value) is int and value > 0 else None


def _tool(function: Json) -> Tool:
    return Tool(str(function.get("name")), _object(function.get("parameters")), strict=bool(function.get("strict")))


def promises(body: Json) -> Promises:
    streamed, stop, choice = body.get("stream") is True, body.get("stop"), body.get("tool_choice")
    wanted, named = _object(body.get("response_format")), _object(_object(choice).get("function"))
    return Promises(
        streamed=streamed,
        max_tokens=_positive(body.get("max_tokens", body.get("max_completion_tokens"))),
        choices=_positive(body.get("n")) or 1,
        model=str(body.get("model", "")),
        wants_usage=not streamed or bool(_object(body.get("stream_options")).get("include_usage")),
        stops=tuple(each for each in _list(stop) or [stop] if isinstance(each, str) and each),
        stop_token_ids=tuple(_list(body.get("stop_token_ids"))),
        ignore_eos=bool(body.get("ignore_eos")),
        min_tokens=bool(body.get("min_tokens")),
        echo=bool(body.get("echo")),
        json=wanted["type"] if wanted.get("type") in ("json_object", "json_schema") else "",
        schema=_object(_object(wanted.get("json_schema")).get("schema")),
        constraint=constraint_in(body),
        shaped=any(map(_SHAPING.fullmatch, body)),
        tools=tuple(
            _tool(each) for tool in _list(body.get("tools")) if (each := _object(_object(tool).get("function")))
        ),
        tool_choice="named" if named else choice if choice in ("none", "required") else "auto",
        named_tool=str(named.get("name", "")),
        logit_bias=_object(body.get("logit_bias")),
        switches_reasoning=any(map(_REASONING_SWITCH.search, body)),
    )
