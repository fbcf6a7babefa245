"""One request or action as plain data. Run, replay and shrink share this type, and a script is a list of them."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from loadchaos.data.action import Action
from loadchaos.data.units import Count, Json, Seconds, Share
from loadchaos.data.upstream import Answer

Event = Literal["start", "tick", "upload", "sent", "headers", "token", "tool", "end"]
Api = Literal["chat", "completions", "messages", "responses", "embeddings", "generate"]
WorkloadApi = Literal["chat", "completions", "messages", "responses", "embeddings"]
Same = Literal[
    "",
    "logprobs",
    "sampling",
    "penalties",
    "detokenizer",
    "seed",
    "facts",
    "length",
    "ending",
    "usage",
    "stream",
    "text",
]
UNBOUNDED_TOKENS = 131_072
"""The longest that a reply is taken to be when nothing limits it."""
_SCORING_FACTOR = 8
"""Scoring computes logits for every token of a prompt, which in a small model is several times all the other work."""


class Cue(Struct, frozen=True, omit_defaults=True):
    """A moment: an event, then a delay. An event that never comes counts as having come when its request ends."""

    event: Event = "start"
    """`start` is the script's own; `tick` is the next multiple of `delay`; the others belong to a request."""
    of: str = ""
    """The step whose event it is; empty means this one."""
    count: Count = 1
    """Which `token` or `tool` chunk."""
    delay: Seconds = 0.0
    share: Share = 0.0
    """A further delay, as a share of the usual wait for a first output; that output ends it early."""


class Expect(Struct, frozen=True, omit_defaults=True):
    """What a reply owes beyond the promises in its request's body."""

    contains: str | None = None
    not_contains: str | None = None
    regex: str | None = None
    tool: str | None = None
    """The name of a tool that it must call."""
    arguments: Json | None = None
    """A schema for the arguments of its calls; with `tool`, of that tool's calls."""
    schema: Json | None = None
    finish_reason: str | None = None
    status: int | None = None
    invalid: bool = False
    """The request is wrong on purpose, so a refusal is the right answer."""
    may_refuse: Literal["", "too-long", "any"] = ""
    """The request is valid, yet a 4xx is no fault: one that says it does not fit the context, or any."""
    same: Same = ""
    """What a step's reply must have in common with that of its `twin`, or with the one that it `scores`."""
    within: Annotated[float, Meta(ge=0)] = 0.0
    """How far a logprob may move, or a token may lie under the best one."""

    @property
    def is_about_the_reply(self) -> bool:
        texts = self.contains or self.not_contains or self.regex or self.finish_reason or self.tool
        return bool(texts) or self.schema is not None or self.arguments is not None


class Op(Struct, frozen=True, omit_defaults=True):
    """A request, when it starts, and how its client behaves; or an action, and when it is done."""

    body: Json
    name: str = ""
    api: Api = "chat"
    headers: dict[str, str] = {}
    start: Cue = Cue()
    leave: Cue | None = None
    """When the client leaves; never, if absent."""
    how: Literal["fin", "rst", "half-close"] = "fin"
    read: Literal["promptly", "slowly", "never"] = "promptly"
    follows: str = ""
    """The step whose reply, and a result for each of its tool calls, is appended to the conversation."""
    continues: str = ""
    """The step whose stored reply this one continues, by the id that the server gave it."""
    twin: str = ""
    """The step that this one repeats with one thing changed; the two replies are compared."""
    scores: str = ""
    """The step whose prompt and reply become this one's prompt, so that the server computes their logprobs again."""
    expect: Expect = Expect()
    workload: str = ""
    """The name under which it is counted."""
    tags: tuple[str, ...] = ()
    """The ingredients that it holds."""
    sweep: Literal["", "prompt_tokens", "max_tokens"] = ""
    """The setting that varies across this workload, for finding a boundary."""
    level: int = 0
    """The swept setting's value here."""
    prefix: str = ""
    """A name for the system prompt and tools with which this request starts, the same in all that share them."""
    extends: str = ""
    """The step of its group whose whole prompt is the start of this one's; empty for a first turn or after an edit."""
    all_logprobs: bool = False
    """The logprobs of a long reply are kept past its first tokens, so that an answer after reasoning is compared."""
    verify: bool = False
    """Its reply is computed a second time, and the two are compared."""
    scores_from: int = 0
    """The scores of its prompt's own tokens are kept from this position on; 0 keeps none."""
    upstream: Answer | None = None
    """What the scripted upstream behind a gateway does with it."""
    action: Action | None = None
    """What is done to the server in place of a request. The body is then empty, and only `name` and `start` count."""

    @property
    def prefill_factor(self) -> int:
        """How many times as long as usual its prefill may take."""
        return _SCORING_FACTOR if self.scores_from else 1

    @property
    def compared_with(self) -> str:
        """The step whose exchange this one is judged beside."""
        return self.twin or self.continues or self.scores
