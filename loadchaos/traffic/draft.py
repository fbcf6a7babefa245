"""The request of each kind of workload, before ingredients are added."""

import json
from random import Random

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from loadchaos import apis
from loadchaos.apis.constraints import constrain
from loadchaos.apis.request import Request, Turn, user
from loadchaos.data.baseline import Baseline
from loadchaos.data.op import Api, Expect, Op
from loadchaos.data.profile import Language, Workload
from loadchaos.data.units import Json
from loadchaos.traffic import past_turns, schemas, text
from loadchaos.traffic.inputs.entries import Entry
from loadchaos.traffic.inputs.in_use import requests_file
from loadchaos.traffic.inputs.requests_file import RequestsFile
from loadchaos.traffic.marker import marker
from loadchaos.traffic.sizes import Sizes

_POOL_SIZE = 6
_CHAT_TOKENS = (32, 256)
_TIGHT_EVERY = 4
"""With ample room for reasoning no reply reaches its limit, so one story in this many gets a tight one."""
_ANSWER_TOKENS = 96
_TOKENS_PER_LEVEL = 32
_TEMPLATE_TOKENS = 256


class Draft(Struct):
    """A request being put together."""

    workload: Workload
    baseline: Baseline
    sizes: Sizes
    stop_token_ids: list[int]
    scope: int
    index: int
    rng: Random
    language: Language
    notes: str
    """The filler text of its prompt."""
    request: Request = field(default_factory=Request)
    base: Op = Op({})
    """The user's own request, over which `request` is written. Its body is empty unless the workload is custom."""
    headers: dict[str, str] = {}
    expect: Expect = Expect()
    overruns_context: bool = False
    """Its limit is not lowered to fit the context."""
    variant: str = ""
    """Which of `variants(workload)` it is."""
    settings: list[str] = []
    """The workload's shares, such as `parallel`, that fell on this request."""
    answers: list[str] = []
    """The texts that its regex, choice or grammar allows."""
    modifiers: list[str] = []
    """The modifiers that were applied to it, and that no later one undid."""

    @property
    def api(self) -> Api:
        return self.base.api if self.workload.kind == "custom" else api_for(self.workload)

    @property
    def marker(self) -> str:
        return marker(self.scope, self.index)

    def prompt(self, task: str) -> Turn:
        """The user's turn. The marker comes first, so that no prefix is shared by accident, except in a sweep."""
        if self.workload.sweep and self.workload.sweep.over == "prompt_tokens":
            return user(f"{self.notes}\nTicket {self.marker}. {task}")
        return user(f"Ticket {self.marker}. Notes: {self.notes}\n{task}")

    def limit(self, usual: tuple[int, int], *, is_tight: bool = False) -> None:
        """A tight limit leaves room for only the usual reasoning, and so is likely to cut the answer."""
        baseline = self.baseline
        room = baseline.reasoning_tokens
        if "limits-answer-only" in baseline.habits:
            room = 0  # It would only keep the answer from reaching its limit.
        elif is_tight and baseline.usual_reasoning:
            room = baseline.usual_reasoning
        self.request.max_tokens = self.rng.randint(*(self.workload.max_tokens or usual)) + room

    def allow_too_long(self) -> None:
        """We chose its size by a guess, so a refusal for its length is no finding."""
        self.expect = replace(self.expect, may_refuse=self.expect.may_refuse or "too-long")

    def is_surely_within(self, tokens: int) -> bool:
        """A quick bound on `prompt_tokens`, which spares most requests the guess. It says no if it cannot tell."""
        size = len(msgspec.json.encode((self.request.turns, self.request.tools)))
        return self.workload.kind != "custom" and 2 * size + _TEMPLATE_TOKENS < tokens

    def prompt_tokens(self) -> int:
        return apis.prompt_tokens(apis.changed(self.base, Request(turns=self.request.turns, tools=self.request.tools)))


def api_for(workload: Workload, entry: Entry | None = None) -> Api:
    """A workload that leaves `api` at its default sends a user's body to the API that it is written for."""
    if workload.kind == "embeddings":
        return apis.EMBEDDING
    return (entry and workload.api == apis.DEFAULT and (entry.api or apis.api_of(entry.body))) or workload.api


def plain_variant(api: Api) -> str:
    """Free text is one kind of request through every API that takes a conversation."""
    return apis.DEFAULT if apis.APIS[api].templated else api


def variants(workload: Workload) -> list[str]:
    """What a workload's requests choose among: its formats, its tool choices, or else its API."""
    if workload.kind == "structured":
        return list(workload.formats)
    return list(workload.tool_choice) if workload.kind == "tools" else [plain_variant(api_for(workload))]


def chat(draft: Draft) -> None:
    rng, history = draft.rng, []
    for _ in range(rng.randint(*(draft.workload.turns or (1, 1))) - 1):
        history.append(user(f"Remember these words: {text.filler(rng, 8, draft.language)}"))
        history.append(past_turns.said(draft.baseline, "I will remember them."))
    task = f"Begin with the ticket code, then tell a long story about {rng.choice(text.TOPICS)}."
    draft.request.turns = [*history, draft.prompt(task)]
    draft.limit(_CHAT_TOKENS, is_tight=draft.index % _TIGHT_EVERY == 0)
    draft.variant = plain_variant(draft.api)


def structured(draft: Draft) -> None:
    request = draft.request
    draft.variant = kind = draft.rng.choice(draft.workload.formats)
    task, depth = "Describe the ticket as a short JSON object with two fields.", 1
    if kind == "json_object":
        request.json = kind
    elif kind == "json_schema":
        request.json = kind
        request.schema, depth = _schema(draft)
    else:
        task = "Is the ticket open or closed?"
        draft.answers = [f"{_known(draft, draft.rng, draft.marker)} {state}" for state in ("open", "closed")]
        request.extra = constrain(kind, draft.baseline.constraint_style, draft.answers)
    request.turns = [draft.prompt(task)]
    _limit_to_answer(draft, depth)


def tools(draft: Draft) -> None:
    rng, workload, request = draft.rng, draft.workload, draft.request
    name, other = rng.sample(schemas.TOOL_NAMES, 2)
    choice, strict = rng.choice(workload.tool_choice), not draft.baseline.refuses("strict")
    schema, depth = _schema(draft)
    if rng.random() < workload.no_parameters:
        schema, depth = schemas.record({}), 1
        draft.settings.append("no_parameters")
    request.tools, task = [schemas.offer(name, schema, strict=strict)], f"Call {name} for this ticket."
    if choice == "named" and rng.random() < 0.5:
        # The prompt asks for one tool and tool_choice for another, so only a server that forces the call gets it right.
        request.tools.append(schemas.offer(other, schemas.record({}), strict=strict))
        task = f"Call {other} for this ticket."
    elif choice != "named" and rng.random() < workload.parallel:
        task, depth = f"Call {name} twice, in parallel, for this ticket.", depth + 3
        draft.settings.append("parallel")
    history: list[Turn] = []
    if rng.random() < 0.5 and past_turns.may_make_up_calls(draft.baseline):
        # A small model calls a tool unforced only after seeing it done.
        call = past_turns.answered_call(draft.baseline, name, json.dumps(schemas.example(schema), ensure_ascii=False))
        history = [user(f"Call {name}."), *call, past_turns.said(draft.baseline, "Done.")]
    request.turns = [*history, draft.prompt(task)]
    request.tool_choice, request.named_tool = choice, name
    _limit_to_answer(draft, depth)
    draft.variant = choice


def custom_bodies(workload: Workload) -> list[Json] | RequestsFile:
    return requests_file(workload.file) if workload.body is None else [workload.body]


def custom_entry(workload: Workload, index: int) -> Entry:
    if workload.body is not None:
        return Entry(workload.body)
    return requests_file(workload.file).entry(index % len(requests_file(workload.file)))


def custom(draft: Draft) -> None:
    workload = draft.workload
    entry = custom_entry(workload, draft.index)
    draft.base, draft.request.turns = apis.taken_to(entry.body, api := api_for(workload, entry))
    if entry.trace and draft.baseline.enforces("ignore_eos"):
        draft.request.ignore_eos = True  # The reply is then as long as the trace says.
    needs_limit = workload.file and "no-limit" in apis.APIS[api].lacks and not apis.promises_of(draft.base).max_tokens
    if workload.max_tokens or needs_limit:
        draft.limit(_CHAT_TOKENS)


BUILDERS = {"chat": chat, "structured": structured, "tools": tools, "custom": custom}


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
