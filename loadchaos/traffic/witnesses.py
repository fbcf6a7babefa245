"""Witnesses: requests whose reply depends on every block of their prompt, and is the same each time it is computed."""

from random import Random
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from loadchaos import apis
from loadchaos.apis import constraints
from loadchaos.apis.request import Request, user
from loadchaos.data.baseline import Baseline
from loadchaos.data.events import Witness
from loadchaos.data.op import Op
from loadchaos.data.profile import Hunt
from loadchaos.data.units import Json
from loadchaos.traffic import text
from loadchaos.traffic.known import FORCING_BIAS
from loadchaos.traffic.sizes import room_of

ALTERNATIVES = 5
PENALTY = 2.0
"""Both the presence and the frequency penalty of a penalized witness: the most that the API allows."""
_ANSWER_TOKENS, _LONG_TOKENS = 20, 48
_BRIEF_THOUGHT = 64
"""Reasoning of up to this many tokens costs so little that every witness waits for the answer."""
_WHOLE_TOKENS = {"off": 25, "cut": 100}
"""For each witness sent, about so many tokens go to those that reason to the end: more if only they get an answer."""
_CUT_SHARE = 0.2
"""Where thinking can be turned off, this share of witnesses still starts to think, since that costs little."""
_KNOWN_TEXT_TOKENS = 48
_GLANCE_TOKENS = 6
"""Wrong keys and values move the logprobs of the very next tokens, so most witnesses can be this short."""
_FACT_TOKENS, _MOST_FACTS = 12, 12
_USUAL_BLOCK, _LEAST_PROMPT, _LARGEST_PROMPT = 16, 96, 2200
_SPANNING_EVERY = 4
_PREFILL_S = 1.0
"""A prompt spans three blocks if the server prefills them in this time, and otherwise only one and a half."""
Kind = Literal["facts", "long", "penalized"]
_KINDS: tuple[tuple[Kind, Kind, Kind], ...] = (
    ("facts", "facts", "long"),
    ("penalized", "penalized", "penalized"),
    ("facts", "facts", "long"),
    ("facts", "facts", "facts"),
    ("facts", "facts", "facts"),
    ("facts", "facts", "long"),
)
"""Of the members of each family in turn."""
FAMILIES, _LARGE_FAMILY = len(_KINDS), 3
_INGREDIENTS = {"long": "long-output", "penalized": "penalties"}
"""A kind of witness is left out if `hunt.exclude` names its ingredient."""
_NAMES = (
    "harbor", "garden", "bridge", "castle", "forest", "market", "museum", "island", "valley", "station", "tunnel",
    "village",
)  # fmt: skip


Reasoning = Literal["", "off", "whole", "cut"]
THINKING_SWITCHES: tuple[Json, ...] = (
    {"chat_template_kwargs": {"enable_thinking": False, "thinking": False}},
    {"reasoning_effort": "none"},
    {"thinking": {"type": "disabled"}},
    {"reasoning": {"effort": "none"}},
)
"""The fields by which servers let a request turn thinking off. They are tried in turn."""


class Thinking(Struct, frozen=True):
    """How the model thinks about a witness."""

    switch: Json = {}
    """The fields that were seen to turn it off."""
    tokens: int = 0
    seconds: float = 0.0
    """The length of a witness's reply with its reasoning, and how long it takes on the idle server."""
    room: int = 0
    """What a limit must add for the answer to be reached; 0 if the run has no time for that."""
    is_shown: bool = True
    """A reply that ends inside its reasoning shows something to compare."""
    has_logprobs: bool = True
    """Such a reply has logprobs too."""
    is_unlimited: bool = False
    """A token limit does not cut it."""


class Options(Struct, frozen=True):
    """What the server takes in a witness."""

    logprobs: bool = True
    cold_field: str = "cache_salt"
    """The field that keeps a request from the prefix cache; empty if none is known to."""
    streams_logprobs: bool = True
    """False if a stream leaves out the logprobs of tokens that a parser drops, and a whole reply has them."""
    thinking: Thinking | None = None
    counts_cached: bool = True
    """`prompt_tokens` is the same with a cache hit as without."""

    @property
    def usual_reasoning(self) -> Reasoning:
        """That of most witnesses. Short ones find a rare fault soonest, so they reason only where they must."""
        thinking = self.thinking
        if thinking is None:
            return ""
        if thinking.switch:
            return "off"
        is_cut_useful = thinking.has_logprobs and not thinking.is_unlimited
        if thinking.room and (thinking.tokens <= _BRIEF_THOUGHT or not is_cut_useful):
            return "whole"
        return "cut"

    @property
    def other_reasoning(self) -> dict[Reasoning, float]:
        """That of the few witnesses which test what the usual ones leave out, each with its share of all sends."""
        thinking, usual = self.thinking, self.usual_reasoning
        shares: dict[Reasoning, float] = {}
        if thinking and thinking.room and usual != "whole":
            shares["whole"] = min(0.5, _WHOLE_TOKENS[usual] / max(1, thinking.tokens))
        if thinking and thinking.is_shown and not thinking.is_unlimited and usual == "off":
            shares["cut"] = _CUT_SHARE
        return shares


def cache_fields(options: Options, salt: str, *, cold: bool) -> Json:
    """Requests with one salt share a cache, so a salt that was never used gives a cold prefill."""
    if options.cold_field == "cache_salt":
        return {"cache_salt": salt}
    return {options.cold_field: False} if cold and options.cold_field else {}


def tokens_for_a_hit(baseline: Baseline) -> int:
    """The prompt that it takes to see a hit, where the stated block misleads or only times tell; otherwise 0."""
    cache, step = baseline.cache, baseline.hit_tokens
    if cache and cache.is_coarse:
        return step * (1 + cache.shortfall // step) + step // 4
    return cache.words if cache and cache.source == "times" and cache.words > _LEAST_PROMPT else 0


def prompt_tokens(baseline: Baseline, caps: Hunt) -> int:
    block = baseline.block_tokens or _USUAL_BLOCK
    wanted = max(_LEAST_PROMPT, min(3 * block, max(3 * block // 2, int(_PREFILL_S / baseline.prefill_s))))
    return min(wanted, room_of(baseline) // 3, caps.max_prompt_tokens or wanted)


def neighbour(rng: Random, baseline: Baseline, caps: Hunt) -> Op:
    """A short request that samples unlike any witness, and ends at another step."""
    is_biased = baseline.enforces("logit_bias") and "logit-bias" not in caps.exclude and rng.random() < 0.5
    request = Request(
        turns=[user(f"Tell a story about this: {text.filler(rng, 8)}")],
        temperature=1.5,
        logit_bias={str(baseline.forced_token): FORCING_BIAS} if is_biased else None,
        max_tokens=min(rng.randint(2, _ANSWER_TOKENS), caps.max_tokens or _ANSWER_TOKENS),
        penalty=None if baseline.refuses("penalties") or "penalties" in caps.exclude else 1.5,
    )
    return apis.encode(request)


def known_text(rng: Random, baseline: Baseline, caps: Hunt) -> Op | None:
    """A request whose grammar forces characters of several bytes, so that any model's reply is known beforehand."""
    kinds = [kind for kind in constraints.KINDS if baseline.enforces(kind) and kind not in caps.exclude]
    limit = _KNOWN_TEXT_TOKENS + baseline.reasoning_tokens
    if not kinds or "multibyte" in caps.exclude or limit > (caps.max_tokens or limit):
        return None
    known = " ".join(text.filler(rng, 1, language) for language in rng.sample(text.MULTIBYTE, 2))
    request = Request(turns=[user(f"Repeat exactly this: {known}")], temperature=0, max_tokens=limit)
    request.streamed, request.wants_usage = rng.random() < 0.7, not baseline.refuses("usage")
    request.extra = constraints.constrain(rng.choice(kinds), baseline.constraint_style, [known])
    return apis.encode(request)


class Family:
    """Witnesses whose prompts differ in one fact. A cache that tells blocks apart badly mixes them up."""

    MEMBERS = 3

    def __init__(self, number: int, rng: Random, baseline: Baseline, caps: Hunt, *, must_hit: bool = False) -> None:
        self._number, self._rng, self._baseline, self._caps = number, rng, baseline, caps
        tokens = prompt_tokens(baseline, caps)
        # With large blocks most families span only one edge, since three blocks would leave room for few witnesses.
        if number % _SPANNING_EVERY:
            tokens = min(tokens, max(_LEAST_PROMPT, 5 * baseline.block_tokens // 4))
        largest = min(int(_PREFILL_S / 3 / baseline.prefill_s), _LARGEST_PROMPT)
        # Only the large family is made long enough for a coarse cache, since long prompts leave room for few witnesses.
        for_a_hit = tokens_for_a_hit(baseline)
        is_for_hits = for_a_hit > tokens and for_a_hit * baseline.prefill_s < _PREFILL_S
        largest = min(for_a_hit if is_for_hits else largest, room_of(baseline) // 3)
        largest = min(largest, caps.max_prompt_tokens or largest)
        is_its_turn = number >= 0 and number % len(_KINDS) == _LARGE_FAMILY
        self._is_large = (is_its_turn and largest > 2 * tokens) or (is_for_hits and (is_its_turn or must_hit))
        tokens = largest if self._is_large else tokens
        count = max(3, min(_MOST_FACTS, tokens // (2 * _FACT_TOKENS)))
        self._names = rng.sample(_NAMES, count)
        self._codes = [self._code() for _ in range(count)]
        self._fillers = [text.filler(rng, max(1, tokens // count - _FACT_TOKENS)) for _ in range(count)]
        # The words after the number put the first fact at another place of its block in each family.
        words = rng.randrange(min(baseline.block_tokens or _USUAL_BLOCK, tokens // 4) + 1)
        self._title = f"Record {rng.randrange(10**8)}{' river' * words}."

    def _code(self) -> str:
        return str(self._rng.randrange(1000, 10_000))

    def member(
        self,
        index: int,
        options: Options,
        first_prompt_tokens: int = 0,
        *,
        plain: bool = False,
        reasoning: Reasoning | None = None,
    ) -> Witness:
        """Given the length of member 0, the others are padded to end around a block's edge."""
        codes, rng = list(self._codes), self._rng
        changed = 0 if index < 2 else rng.randrange(1, len(codes) - 1)
        codes[changed] = self._code() if index else codes[changed]
        asked = list(dict.fromkeys([changed, len(codes) - 1, rng.randrange(len(codes))]))[:2]
        lines = (
            f"The {name} code is {code}. {more}."
            for name, code, more in zip(self._names, codes, self._fillers, strict=True)
        )
        padding = self._padding(first_prompt_tokens)
        asking = f"Give the {self._names[asked[0]]} code and the {self._names[asked[-1]]} code"
        question, facts, limit = f"{asking}, and nothing else.", tuple(codes[at] for at in asked), _ANSWER_TOKENS
        request = Request(
            temperature=0,
            streamed=(self._number + index) % 2 == 0,
            wants_usage=not self._baseline.refuses("usage"),
            logprobs=ALTERNATIVES if options.logprobs else None,
        )
        reasoning = options.usual_reasoning if reasoning is None else reasoning
        if not options.streams_logprobs and reasoning != "off":
            request.streamed = False
        kind = "facts" if plain else self._kind(index, options)
        may_glance = options.logprobs and options.cold_field == "cache_salt" and reasoning != "whole"
        if kind == "facts" and may_glance and self._number > 0:
            limit, facts = _GLANCE_TOKENS, ()
        elif kind == "long":
            # A long reply is still being written when the KV cache fills, and so gets preempted.
            question, facts, limit = f"{asking}, then tell a long story about them.", (), _LONG_TOKENS
            request.ignore_eos = (
                self._baseline.enforces("ignore_eos") and "ignore-eos" not in self._caps.exclude
            ) or None
        elif kind == "penalized":
            # The task calls for repeats, so the reply changes if it loses its penalties or gets a neighbour's.
            question, facts = f"Say the {self._names[asked[0]]} code ten times.", ()
            request.penalty = PENALTY
        if options.thinking and reasoning == "off":
            request.extra = options.thinking.switch
        elif options.thinking and reasoning == "whole":
            limit += options.thinking.room
        elif reasoning == "cut":
            facts = ()
        request.max_tokens = min(limit, self._caps.max_tokens or limit)
        request.turns = [user(f"{self._title} {' '.join(lines)}{' river' * padding}\n{question}")]
        op = replace(apis.encode(request), all_logprobs=options.logprobs and reasoning == "whole")
        return Witness(self.MEMBERS * self._number + index, kind, op, facts, self._is_large, reasoning)

    def _padding(self, first_prompt_tokens: int) -> int:
        if not first_prompt_tokens or self._caps.max_prompt_tokens:
            return 0
        block = self._baseline.block_tokens or _USUAL_BLOCK
        padding = (self._rng.randint(-1, 1) - first_prompt_tokens) % block
        return padding if padding * self._baseline.prefill_s < _PREFILL_S / 2 else 0

    def _kind(self, index: int, options: Options) -> Kind:
        kind, baseline = _KINDS[self._number % len(_KINDS)][index], self._baseline
        if _INGREDIENTS.get(kind) in self._caps.exclude:
            return "facts"
        if kind == "penalized" and (baseline.refuses("penalties") or not options.logprobs):
            return "facts"
        return kind
