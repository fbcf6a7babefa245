"""What is sent through a gateway: requests that are easy to damage, awkward replies, cancels and failures."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from random import Random
from typing import Any, Literal

from msgspec.structs import replace

from loadchaos.apis.promises import Tool
from loadchaos.apis.request import Part, Request, Turn, assistant, user
from loadchaos.data.exchange import Call
from loadchaos.data.op import Cue
from loadchaos.data.upstream import Answer, Delta, Failure, How
from loadchaos.traffic import text
from loadchaos.traffic.known import image_url
from loadchaos.traffic.marker import PLACEHOLDER

Family = Literal["request", "reply", "cancel", "failure"]


@dataclass
class Draft:
    """One request and its answer, which each case changes in place."""

    rng: Random
    request: Request
    answer: Answer
    leave: Cue | None = None

    def ask(self, **fields: Any) -> None:
        self.request = replace(self.request, **fields)

    def say(self, *deltas: Delta | str, **fields: Any) -> None:
        pieces = [Delta(each) if isinstance(each, str) else each for each in deltas]
        self.answer = replace(self.answer, deltas=pieces or self.answer.deltas, **fields)

    def precede(self, *turns: Turn) -> None:
        """Put turns before the last question. A system prompt goes first of all."""
        *earlier, last = self.request.turns or []
        self.ask(turns=sorted([*earlier, *turns, last], key=lambda turn: turn.role != "system"))


@dataclass(frozen=True)
class Case:
    family: Family
    description: str
    apply: Callable[[Draft], None]
    needs: str = ""
    """A feature that some APIs have no field for, or `chat` if only that API has one."""
    is_optional: bool = False
    """A gateway may refuse it, though it may not change it."""
    streamed: bool | None = None
    """None stands for both ways."""


CASES: dict[str, Case] = {}
LONG_DELTAS, LONG_GAP_S = 48, 0.25
"""A reply that is to be cancelled lasts 12 s, which is well past the patience for a cancel."""

_AWKWARD = ' "quoted" \\n\\ back\tslash <b>&amp;</b> {{ x }} %s e\u0301 \u2028 \u202e 日本語 👩‍👩‍👧 \n\n'
_SCHEMA = {
    "type": "object",
    "properties": {"why": {"type": "string", "maxLength": 80}, "answer": {"enum": ["yes", "no"]}},
    "required": ["why", "answer"],
    "additionalProperties": False,
}
_CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
_TOOLS = [Tool("get_weather", _CITY, "The weather in a city."), Tool("get_time", _CITY, "The time in a city.")]


def _case(name: str, family: Family, description: str, **options: Any) -> Callable[[Callable[[Draft], None]], None]:
    def add(apply: Callable[[Draft], None]) -> None:
        CASES[name] = Case(family, description, apply, **options)

    return add


def _asking(name: str, description: str, fields: dict[str, Any], **options: Any) -> None:
    def apply(draft: Draft) -> None:
        draft.ask(**fields | {"extra": draft.request.extra | fields.get("extra", {})})

    CASES[name] = Case("request", description, apply, **options)


def _saying(name: str, description: str, *deltas: Delta | str, options: dict[str, Any] = {}, **fields: Any) -> None:  # noqa: B006
    CASES[name] = Case("reply", description, lambda draft: draft.say(*deltas, **fields), **options)


def _call(index: int, name: str, arguments: object) -> list[Delta]:
    written = json.dumps(arguments, ensure_ascii=False)
    # The marker stays in one piece, so that it can be replaced.
    pieces = re.findall(f"{PLACEHOLDER}|(?:(?!{PLACEHOLDER}).){{1,9}}", written)
    return [Delta(call=index, name=name), *(Delta(call=index, arguments=piece) for piece in pieces)]


def _weather(index: int = 0) -> list[Delta]:
    return _call(index, "get_weather", {"city": f'Zürich "{PLACEHOLDER}"'})


# Cases of the family `request` leave the answer alone, so that any of them can be sent together.

_asking("sampling", "a temperature and top_p", {"temperature": 0.3, "top_p": 0.85})
_asking("zero-temperature", "a temperature of 0", {"temperature": 0})
_asking("zero-seed", "a seed of 0", {"seed": 0}, needs="seed", is_optional=True)
_asking("large-seed", "a seed that a double cannot hold", {"seed": 2**53 + 1}, needs="seed", is_optional=True)
_asking("penalties", "presence and frequency penalties", {"penalty": 0.5}, needs="chat", is_optional=True)
_asking("logit-bias", "a logit bias", {"logit_bias": {"1234": -100, "77": 2.5}}, needs="chat", is_optional=True)
_asking("logprobs", "logprobs", {"logprobs": 1}, needs="chat", is_optional=True)
_asking("stops", "stop strings with blanks around them", {"stops": ["\nUser: ", " <end>"]}, needs="stop")
_asking("many-stops", "six stop strings", {"stops": [f"<{n}>" for n in range(6)]}, needs="stop", is_optional=True)
_asking("effort", "a reasoning effort", {"extra": {"reasoning_effort": "low"}}, needs="chat", is_optional=True)
_asking(
    "extensions",
    "the fields that engines add to the API",
    {"extra": {"top_k": 7, "min_p": 0.125, "chat_template_kwargs": {"enable_thinking": False}}},
    needs="chat",
    is_optional=True,
)
_asking(
    "new-limit-field",
    "a limit in max_completion_tokens",
    {"max_tokens": 0, "extra": {"max_completion_tokens": 1777}},
    needs="chat",
    is_optional=True,
)


@_case("system-prompt", "request", "a system prompt and earlier turns")
def _system_prompt(draft: Draft) -> None:
    draft.precede(Turn("system", "Answer in few words.\n\nNever guess."), user("Hello."), assistant("Hello. Go on."))


@_case("awkward-prompt", "request", "a prompt with quotes, markup, blanks and several scripts")
def _awkward_prompt(draft: Draft) -> None:
    draft.precede(user(f"Copy this:{_AWKWARD}End."), assistant(f"Here:{_AWKWARD}End."))


@_case("long-prompt", "request", "a prompt of 8,000 words", is_optional=True)
def _long_prompt(draft: Draft) -> None:
    draft.precede(user(text.filler(draft.rng, 8000).strip()), assistant("Noted."))


@_case("image", "request", "an image", is_optional=True)
def _image(draft: Draft) -> None:
    draft.precede(user("What is this?", Part("image", image_url(40))), assistant("A square."))


@_case("tool-results", "request", "earlier calls with their results")
def _tool_results(draft: Draft) -> None:
    calls = Call("call00001", "get_weather", '{"city": "Oslo"}'), Call("call00002", "get_time", '{"city": "東京"}')
    results = [Turn("tool", said, result_of=call.id) for call, said in zip(calls, ("rain", "09:30"), strict=True)]
    draft.precede(user("Look it up."), Turn("assistant", "I will.", calls), *results, assistant("Rain, at 09:30."))
    draft.ask(tools=_TOOLS)


# A request has one case of the family `reply`. Those whose request shapes the reply are here too.

_saying("plain", "a plain reply")
_saying(
    "blank-deltas", "empty deltas and deltas of blanks", " ", "", PLACEHOLDER, "\n\n", "", "  ", "a", " ", "\t", "\n"
)
_saying("repeats", "a delta that comes many times", PLACEHOLDER, *[" no"] * 24, "0", "null", "false")
_saying("empty", "a reply with no text", "")
_saying("awkward-text", "quotes, markup and several scripts", PLACEHOLDER, *_AWKWARD.partition("日"))
_saying("split-characters", "characters that are split between reads", PLACEHOLDER, "é", "語", "🙂", framing="split")
_saying(
    "like-framing",
    "text that looks like the stream's framing",
    *(PLACEHOLDER, "data: ", "[DONE]", "\n\ndata: [DONE]\n\n", 'event: error\ndata: {"error": {}}\n\n', ": end"),
)
_saying("large-delta", "a delta of 80,000 bytes", PLACEHOLDER, " word" * 16_000)
_saying("one-write", "a whole stream in one write", framing="one-write", options={"streamed": True})
_saying("crlf", "lines that end in CR LF", framing="crlf", options={"streamed": True})
_saying("comments", "comments between events", framing="comments", options={"streamed": True})
_saying("late-finish", "text in the event that finishes", framing="finish-with-text", options={"streamed": True})
_saying("slow", "a stream that takes a second", gap=0.2, options={"streamed": True})
_saying("length", "a reply that its limit cut", finish="length")
_saying("filtered", "a reply that a filter cut", finish="content_filter")
_saying("reasoning", "reasoning before the answer", Delta(reasoning="Let me"), Delta(reasoning=" see.\n"), PLACEHOLDER)
_saying("refusal", "a refusal", Delta(refusal="I cannot "), Delta(refusal=PLACEHOLDER), options={"needs": "chat"})


@_case("two-choices", "reply", "two choices", needs="n", is_optional=True)
def _two_choices(draft: Draft) -> None:
    draft.ask(choices=2)
    draft.say(PLACEHOLDER, Delta("Another", choice=1), " one", Delta(" reply", choice=1), Delta(".", choice=1))


def _json_reply(draft: Draft) -> None:
    draft.say('{"why": "', PLACEHOLDER, '", "answer"', ': "yes"}')


@_case("json-object", "reply", "JSON mode", needs="json_object", is_optional=True)
def _json_object(draft: Draft) -> None:
    draft.ask(json="json_object")
    _json_reply(draft)


@_case("json-schema", "reply", "a JSON schema", is_optional=True)
def _json_schema(draft: Draft) -> None:
    draft.ask(json="json_schema", schema=_SCHEMA)
    _json_reply(draft)


def _calling(name: str, description: str, deltas: list[Delta], finish: str = "tool_calls", **fields: Any) -> None:
    def apply(draft: Draft) -> None:
        draft.ask(**{"tools": _TOOLS} | fields | {"extra": draft.request.extra | fields.get("extra", {})})
        draft.say(*deltas, finish=finish)

    CASES[name] = Case("reply", description, apply, needs="chat" if "extra" in fields else "")


def _interleaved(one: list[Delta], other: list[Delta]) -> Iterator[Delta]:
    for at in range(max(len(one), len(other))):
        yield from one[at : at + 1] + other[at : at + 1]


_TIME = _call(1, "get_time", {"city": "東京"})
_calling("call", "a tool call", _weather())
_calling("text-and-call", "text before a call", [Delta("One moment."), *_weather()])
_calling("whole-call", "a call in one delta", [Delta(call=0, name="get_time", arguments='{"city": "Oslo"}')])
_calling("two-calls", "two calls, one after the other", _weather() + _TIME)
_calling("interleaved-calls", "two calls whose deltas alternate", list(_interleaved(_weather(), _TIME)))
_calling("cut-call", "a call that its limit cut", _weather()[:3], "length")
_calling("named-tool", "a tool_choice that names a tool", _weather(), tool_choice="named", named_tool="get_weather")
_calling("required-tool", "a tool_choice of required", _weather(), tool_choice="required")
_calling("no-tool", "a tool_choice of none", [Delta(PLACEHOLDER)], "stop", tool_choice="none")
_calling("one-call-only", "a request with parallel_tool_calls: false", _weather(), extra={"parallel_tool_calls": False})
_calling(
    "strict-tool",
    "a strict tool",
    _call(0, "decide", {"why": PLACEHOLDER, "answer": "no"}),
    tools=[Tool("decide", _SCHEMA, "Decide.", strict=True)],
)
_calling("bare-tool", "a tool with no parameters", _call(0, "ping", {}), tools=[Tool("ping", description="Ping.")])


def _leaving(name: str, description: str, leave: Cue, *, streamed: bool, **fields: Any) -> None:
    def apply(draft: Draft) -> None:
        draft.say(PLACEHOLDER, *[" and on"] * LONG_DELTAS, **{"gap": LONG_GAP_S} | fields)
        draft.leave = leave

    CASES[name] = Case("cancel", description, apply, streamed=streamed)


_SOON = Cue("sent", delay=1.0)
_LATE_S = LONG_DELTAS * LONG_GAP_S
_leaving("leave-mid-stream", "a client that leaves mid-stream", Cue("token", count=2), streamed=True)
_leaving("leave-early", "a client that leaves before the first token", _SOON, streamed=True, first=_LATE_S, gap=0)
_leaving("leave-unstreamed", "a client that leaves a reply that is not streamed", _SOON, streamed=False)


def _failing(name: str, description: str, failure: Failure, streamed: bool | None = None) -> None:
    def apply(draft: Draft) -> None:
        draft.say(failure=failure)
        draft.leave = _SOON if failure.how == "silence" else None

    CASES[name] = Case(
        "cancel" if failure.how == "silence" else "failure",
        f"from the upstream: {description}",
        apply,
        streamed=streamed,
    )


FAILURE_WORDS: dict[How, str] = {
    "status": "an error status",
    "reset": "a reset connection",
    "drop": "a connection that closes inside the response",
    "close": "a clean end with no finish reason",
    "error-frame": "an error in a response with status 200",
    "finish-error": "the finish reason `error`",
    "finish-abort": "the finish reason `abort`",
    "silence": "silence",
}
_STAGES = {"at-once": (None, "before the headers"), "early": (0, "before any output"), "late": (3, "after some output")}


def _define_failures() -> None:
    _failing("429", "a 429 with Retry-After", Failure(status=429, retry_after=1))
    for status in (400, 500, 502, 503):
        _failing(str(status), f"a {status}", Failure(status=status))
    _failing("503-once", "a 503 at the first try only", Failure(status=503, times=1))
    _failing("reset-once", "a reset after some output, at the first try only", Failure("reset", 3, times=1))
    for how, words in FAILURE_WORDS.items():
        for stage, (after, when) in _STAGES.items():
            if how != "status" and (after is not None or how in ("reset", "drop", "silence")):
                # A reply that is not streamed has no stage between its headers and its output.
                _failing(f"{how}-{stage}", f"{words}, {when}", Failure(how, after), True if after == 0 else None)


_define_failures()
