"""Whether one reply shows a feature at work."""

import re

from loadchaos.check.reply.structure import json_format, leading_value, misfit
from loadchaos.check.reply.tools import named_choice, offered
from loadchaos.data.baseline import FeatureName
from loadchaos.data.exchange import Choice, Exchange, Refusal
from loadchaos.plan.probes import FORCED_LENGTH, KNOWN

_UNSUPPORTED = re.compile(r"(?i)not support|unsupported|not implemented|not enabled|requires? --|is not allowed")
_EXCEPTION = re.compile(r"\b[A-Z]\w*Error\b|operand|object does not|NoneType")


def works(name: FeatureName, exchange: Exchange) -> bool | None:
    """None when the reply was over too soon to tell."""
    choice, body = exchange.reply.first, exchange.op.body
    text = choice.content.strip()
    too_soon = choice.finish == "length" and not text and not choice.calls
    match name:
        case "json_object":
            return text[0] in "{[" if text else None
        case "json_schema":
            # No model can guess the known answer, so with it the schema was applied, whatever else went wrong.
            return KNOWN in text or _fits(text, (json_format(body) or ("", {}))[1], choice)
        case "tools" | "tool_required":
            return None if too_soon else bool(choice.calls)
        case "tool_named":
            wanted = named_choice(body) or [*offered(body)][-1]
            return None if too_soon else any(call.name == wanted for call in choice.calls)
        case "strict":
            if not choice.calls:
                return None
            call = choice.calls[0]
            return _fits(call.arguments, offered(body).get(call.name, {}).get("parameters", {}), choice)
        case "stop":
            return choice.finish == "stop" and all(len(text.partition(stop)[2]) < 16 for stop in body["stop"])
        case "ignore_eos":
            return choice.finish == "length"
        case "stop_token_ids":
            return choice.finish == "stop" and exchange.row.tokens <= 2
        case "regex" | "choice" | "grammar":
            return KNOWN in text
        case "n":
            return len(exchange.reply.choices) > 1
        case "logprobs":
            return '"logprob"' in exchange.raw
    return True


def _fits(text: str, schema: dict[str, object], choice: Choice) -> bool | None:
    if found := leading_value(text):
        return misfit(found[0], schema) is None
    return None if choice.finish == "length" and text[:1] in ("", "{") else False


def forced_text(exchange: Exchange) -> str:
    """The token that fills the whole reply, if one does. The first may lack its leading blank."""
    choice = exchange.reply.first
    text = choice.reasoning + choice.content
    size = -(-len(text) // FORCED_LENGTH)
    token = text[-size:]
    return token if text and (token * FORCED_LENGTH).strip() == text.strip() else ""


def is_unsupported(error: Refusal) -> bool:
    """Some servers say so with a 5xx. An exception that happens to use the same words is a failure."""
    says_so = _UNSUPPORTED.search(error.message) and not _EXCEPTION.search(error.message)
    return 400 <= error.code < 500 or error.code == 501 or bool(says_so)
