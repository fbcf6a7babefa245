"""The requests that loadchaos sends on its own account: known-good ones, feature trials and long generations."""

import json
from random import Random

from loadchaos.apis.constraints import constrain
from loadchaos.data.baseline import Baseline, FeatureName
from loadchaos.data.op import Cue, Op
from loadchaos.data.units import Json
from loadchaos.plan import schemas, text
from loadchaos.plan.bodies import as_completion, call_turns, user
from loadchaos.plan.marker import marker
from loadchaos.plan.modifiers import COUNTING_TASK, FORCING_BIAS, image_part
from loadchaos.plan.recipe import ASSUMED_CONTEXT, merged, with_streaming

COUNTED = "2, 3"
KNOWN = marker(0, 100)
FORCED_TOKENS = (24242, 27182, 16180, 31415, 14142)
"""Tried in turn, until one is a word. They are rare in any vocabulary, so no model loops on them unaided."""
FORCED_LENGTH = 8
PREFILL_TOKENS = 256
_GREETINGS = ("Say hello.", "Name a colour.", "What is two plus two?", "Name a river.", "Say goodbye.")


def small(baseline: Baseline, prompt: str, tokens: int, fields: Json | None = None, *, streamed: bool = True) -> Op:
    body = {"messages": [user(prompt)], "max_tokens": tokens + baseline.reasoning_tokens, "temperature": 0}
    return Op(with_streaming(merged(body, fields or {}), streamed, baseline))


def counting(baseline: Baseline, *, streamed: bool = True) -> Op:
    return small(baseline, COUNTING_TASK, 16, streamed=streamed)


def ping(baseline: Baseline) -> Op:
    """The least that shows an engine at work."""
    return small(baseline, COUNTING_TASK, 4, {"max_tokens": 4})


def prefill(baseline: Baseline, salt: int) -> Op:
    prompt = text.filler(Random(salt), min(PREFILL_TOKENS, (baseline.context or ASSUMED_CONTEXT) // 2))
    return small(baseline, prompt, 2, {"max_tokens": 2})


def long_generation(
    baseline: Baseline,
    tokens: int,
    *,
    streamed: bool = True,
    prompt: str = "",
    leave: Cue | None = None,
    name: str = "",
) -> Op:
    fields: Json = {"max_tokens": tokens, "temperature": None}
    if baseline.enforces("ignore_eos"):
        fields["ignore_eos"] = True
    op = small(
        baseline, f"{prompt}\nWrite a very long story, in twenty chapters.".strip(), 0, fields, streamed=streamed
    )
    return Op(op.body, name=name, leave=leave)


def forcing(baseline: Baseline, token: int, *, as_stop: bool = False) -> Op:
    fields: Json = {"logit_bias": {str(token): FORCING_BIAS}, "max_tokens": FORCED_LENGTH}
    return small(baseline, "Say hello.", 0, fields | ({"stop_token_ids": [token]} if as_stop else {}))


def trial(name: FeatureName, attempt: int, baseline: Baseline) -> tuple[Op, Op | None]:
    """A request whose reply shows whether a feature works, and its control: would the model do that unaided?"""
    greeting, streamed = _GREETINGS[attempt % len(_GREETINGS)], attempt % 2 == 0

    def ask(prompt: str, tokens: int, fields: Json | None = None) -> Op:
        return small(baseline, prompt, tokens, fields, streamed=streamed)

    def forced(prompt: str, tools: list[Json], choice: object) -> tuple[Op, Op]:
        return ask(prompt, 64, {"tools": tools, "tool_choice": choice}), ask(prompt, 32, {"tools": tools})

    coded = schemas.record({"code": schemas.constant(KNOWN)})
    clock, weather = (schemas.tool(tool, schemas.record({}), strict=False) for tool in ("get_time", "get_weather"))
    match name:
        case "json_object":
            prompt = f"{greeting} Use plain words, not JSON."
            return ask(prompt, 12, {"response_format": {"type": "json_object"}}), ask(prompt, 6)
        case "json_schema":
            return ask(greeting, 48, {"response_format": schemas.schema_format(coded)}), None
        case "tools":
            shown = [user("What time is it?"), *call_turns("get_time", json.dumps({}), "call00001")]
            shown += [{"role": "assistant", "content": "It is noon."}, user("What time is it now?")]
            return ask("", 40, {"messages": shown, "tools": [clock], "tool_choice": "auto"}), None
        case "tool_required":
            return forced(f"{greeting} Do not call any tool.", [clock], "required")
        case "tool_named":
            return forced(f"{greeting} Do not call get_weather.", [clock, weather], schemas.named("get_weather"))
        case "strict":
            choice = schemas.named("get_time") if baseline.enforces("tool_named") else "required"
            tools = [schemas.tool("get_time", coded, strict=True)]
            return forced(f"{greeting} Call get_time with the code 7.", tools, choice)[0], None
        case "stop":
            return ask("Describe the sea in three sentences.", 24, {"stop": ["e"]}), None
        case "ignore_eos":
            return ask("Say yes.", 0, {"ignore_eos": True, "max_tokens": 24}), None
        case "stop_token_ids":
            return forcing(baseline, baseline.forced_token or FORCED_TOKENS[0], as_stop=True), None
        case "regex" | "choice" | "grammar":
            return ask(greeting, 32, constrain(name, baseline.constraint_style, [KNOWN])), None
        case "images":
            content = [{"type": "text", "text": "Name the colour."}, image_part(200)]
            return ask("", 4, {"messages": [{"role": "user", "content": content}]}), None
        case "completions":
            return Op(as_completion(ask(greeting, 4).body), api="completions"), None
    fields: dict[str, Json] = {
        "n": {"n": 2, "temperature": 0.8},
        "logprobs": {"logprobs": True, "top_logprobs": 1},
        "penalties": {"presence_penalty": 0.5, "frequency_penalty": 0.5},
    }
    return small(baseline, greeting, 4, fields[name], streamed=False), None
