"""What a request's body obliges a server to, in terms that no API owns."""

from typing import Literal

from msgspec import Struct

from loadchaos.data.units import Json


class Tool(Struct, frozen=True):
    name: str
    parameters: Json = {}
    description: str = ""
    strict: bool = False


class Constraint(Struct, frozen=True):
    """A vendor's own constraint on the reply's text."""

    kind: Literal["regex", "choice", "grammar"]
    style: str
    """The family of fields that carries it. A server obeys only its own."""
    pattern: str
    """A regex of the texts that it allows."""


class Promises(Struct, frozen=True):
    streamed: bool = False
    max_tokens: int | None = None
    choices: int = 1
    """In all: `n` for each of the prompts."""
    prompts: int = 1
    spare_choices: int = 0
    """With `best_of`, this many more are generated and may be counted, and are not returned."""
    model: str = ""
    templated: bool = True
    """The server applies a chat template, and parses reasoning and calls out of the text."""
    wants_usage: bool = True
    stops: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    min_tokens: bool = False
    """A least length is set, which overrides stops until it is reached."""
    echo: bool = False
    shows_special_tokens: bool = False
    json: Literal["", "json_object", "json_schema"] = ""
    schema: Json = {}
    constraint: Constraint | None = None
    shaped: bool = False
    """A format, a tool, a constraint, a penalty or a least length may overrule a logit bias."""
    tools: tuple[Tool, ...] = ()
    tool_choice: Literal["auto", "none", "required", "named"] = "auto"
    named_tool: str = ""
    logprobs: bool = False
    logit_bias: dict[str, float] = {}
    switches_reasoning: bool = False
    """The body has a field that may turn reasoning on, so tokens may be counted that are never shown."""
    parses_arguments: bool = False
    """A call's arguments come as an object, so `{}` may stand in for those of a call that was cut."""
    continues: bool = False
    """The server puts a stored conversation before this one."""
    inputs: tuple[str | None, ...] = ()
    """The texts that are each owed a vector; None stands for one that is given as token ids."""
    is_plain_input: bool = True
    """No field, such as a task's name or a truncation, may change the vectors."""
    may_be_refused: bool = False
    """Some servers of this API take the request, and others rightly do not."""
