"""The body of each kind of workload, before ingredients are added."""

import json
from dataclasses import dataclass, field
from functools import cache
from random import Random
from typing import Any

from loadchaos.apis.constraints import constrain
from loadchaos.data.op import Expect
from loadchaos.data.profile import Language, Workload
from loadchaos.data.units import Json
from loadchaos.inputs.requests_file import RequestsFile
from loadchaos.plan import schemas, text
from loadchaos.plan.marker import marker
from loadchaos.plan.recipe import Recipe

_POOL_SIZE = 6
_CHAT_TOKENS = (32, 256)
_ANSWER_TOKENS = 96
_TOKENS_PER_LEVEL = 32


@dataclass(slots=True)
class Draft:
    """A request being put together."""

    recipe: Recipe
    workload: Workload
    index: int
    rng: Random
    language: Language
    notes: str
    """The filler text of its prompt."""
    body: Json = field(default_factory=dict)
    headers: dict[str, str] = field(default_factory=dict)
    tags: list[str] = field(default_factory=list)
    expect: Expect = field(default_factory=Expect)

    @property
    def marker(self) -> str:
        return marker(self.recipe.scope, self.index)

    def prompt(self, task: str) -> Json:
        """The user's turn. The marker comes first, so that no prefix is shared by accident, except in a sweep."""
        if self.workload.sweep and self.workload.sweep.over == "prompt_tokens":
            return user(f"{self.notes}\nTicket {self.marker}. {task}")
        return user(f"Ticket {self.marker}. Notes: {self.notes}\n{task}")

    def limit(self, usual: tuple[int, int]) -> None:
        tokens = self.rng.randint(*(self.workload.max_tokens or usual))
        self.body["max_tokens"] = tokens + self.recipe.baseline.reasoning_tokens


def user(content: str) -> Json:
    return {"role": "user", "content": content}


def call_turns(name: str, arguments: str, call_id: str) -> list[Json]:
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
    return [{"role": "assistant", "content": "", "tool_calls": [call]}, tool_result(call_id)]


def tool_result(call_id: str) -> Json:
    return {"role": "tool", "tool_call_id": call_id, "content": '{"ok": true}'}


def chat(draft: Draft) -> None:
    rng, history = draft.rng, []
    for _ in range(rng.randint(*draft.workload.turns) - 1):
        history.append(user(f"Remember these words: {text.filler(rng, 8, draft.language)}"))
        history.append({"role": "assistant", "content": "I will remember them."})
    task = f"Begin with the ticket code, then tell a long story about {rng.choice(text.TOPICS)}."
    draft.body["messages"] = [*history, draft.prompt(task)]
    draft.limit(_CHAT_TOKENS)
    draft.tags.append("completions" if draft.workload.api == "completions" else "plain")


def structured(draft: Draft) -> None:
    kind = draft.rng.choice(draft.workload.formats)
    task, depth = "Describe the ticket as a short JSON object with two fields.", 1
    if kind == "json_object":
        draft.body["response_format"] = {"type": "json_object"}
    elif kind == "json_schema":
        schema, depth = _schema(draft)
        draft.body["response_format"] = schemas.schema_format(schema)
    else:
        task = "Is the ticket open or closed?"
        answers = [f"{_known(draft, draft.rng, draft.marker)} {state}" for state in ("open", "closed")]
        draft.body |= constrain(kind, draft.recipe.baseline.constraint_style, answers)
    draft.body["messages"] = [draft.prompt(task)]
    _limit_to_answer(draft, depth)
    draft.tags.append(kind.replace("_", "-"))


def tools(draft: Draft) -> None:
    rng, workload, baseline = draft.rng, draft.workload, draft.recipe.baseline
    name, other = rng.sample(schemas.TOOL_NAMES, 2)
    choice, strict = rng.choice(workload.tool_choice), not baseline.refuses("strict")
    schema, depth = _schema(draft)
    if rng.random() < workload.no_parameters:
        schema, depth = schemas.record({}), 1
        draft.tags.append("tool-no-parameters")
    offered, task = [schemas.tool(name, schema, strict=strict)], f"Call {name} for this ticket."
    if choice == "named" and rng.random() < 0.5:
        # The prompt pulls one way and tool_choice the other, so only a server that forces the call gets it right.
        offered.append(schemas.tool(other, schemas.record({}), strict=strict))
        task = f"Call {other} for this ticket."
    elif choice != "named" and rng.random() < workload.parallel:
        task, depth = f"Call {name} twice, in parallel, for this ticket.", depth + 3
        draft.tags.append("tool-parallel")
    history: list[Json] = []
    if rng.random() < 0.5:
        # A small model calls a tool unforced only after seeing it done.
        arguments = json.dumps(schemas.example(schema), ensure_ascii=False)
        history = [user(f"Call {name}."), *call_turns(name, arguments, "call00001")]
        history.append({"role": "assistant", "content": "Done."})
    draft.body |= {"messages": [*history, draft.prompt(task)], "tools": offered}
    draft.body["tool_choice"] = schemas.named(name) if choice == "named" else choice
    _limit_to_answer(draft, depth)
    draft.tags.append(f"tool-{choice}")


def custom(draft: Draft) -> None:
    workload = draft.workload
    if workload.body is None:
        bodies = _open(workload.file)
        draft.body = dict(bodies[draft.index % len(bodies)])
    else:
        draft.body = dict(workload.body)
    if workload.max_tokens:
        draft.body.pop("max_completion_tokens", None)
        draft.limit(workload.max_tokens)
    draft.expect = workload.expect


BUILDERS = {"chat": chat, "structured": structured, "tools": tools, "custom": custom}
_open = cache(RequestsFile)


def as_completion(body: Json) -> Json:
    """A chat body for /v1/completions."""
    if "messages" not in body:
        return body
    turns: list[Any] = [message.get("content") for message in body["messages"] if isinstance(message, dict)]
    prompt = "\n".join(turn for turn in turns if isinstance(turn, str)) + "\n"
    rest = {key: value for key, value in body.items() if key not in ("messages", "top_logprobs")}
    return rest | {"prompt": prompt} | ({"logprobs": 1} if body.get("logprobs") is True else {})


def _schema(draft: Draft) -> tuple[Json, int]:
    """Half are new and half come from a small pool: grammar caches have bugs of both kinds."""
    rng, own = draft.rng, draft.marker
    if rng.random() < 0.5:
        entry = rng.randrange(_POOL_SIZE)
        rng, own = Random(entry), marker(0, entry)
    depth = rng.randint(*draft.workload.depth)
    return schemas.random_schema(rng, depth, _known(draft, rng, own)), depth


def _known(draft: Draft, rng: Random, own: str) -> str:
    return own if draft.language == "english" else f"{text.filler(rng, 12, draft.language)} {own}"


def _limit_to_answer(draft: Draft, depth: int) -> None:
    tokens = _ANSWER_TOKENS + _TOKENS_PER_LEVEL * (depth - (draft.language == "english"))
    draft.limit((tokens, tokens))
