"""Witnesses: requests whose reply depends on every block of their prompt, and is the same each time it is computed."""

from random import Random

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
from loadchaos.plan import text
from loadchaos.plan.known import FORCING_BIAS
from loadchaos.plan.sizes import room_of

ALTERNATIVES = 5
PENALTY = 2.0
"""Both the presence and the frequency penalty of a penalized witness: the most that the API allows."""
_ANSWER_TOKENS, _LONG_TOKENS = 20, 48
_KNOWN_TEXT_TOKENS = 48
_GLANCE_TOKENS = 6
"""Wrong keys and values move the logprobs of the very next tokens, so most witnesses can be this short."""
_FACT_TOKENS, _MOST_FACTS = 12, 12
_USUAL_BLOCK, _LEAST_PROMPT, _LARGEST_PROMPT = 16, 96, 2200
_SPANNING_EVERY = 4
_PREFILL_S = 1.0
"""A prompt spans three blocks if the server prefills them in this time, and otherwise only one and a half."""
_KINDS = (
    ("facts", "facts", "long"),
    ("penalized", "penalized", "penalized"),
    ("facts", "facts", "long"),
    ("facts", "facts", "facts"),
    ("facts", "script", "long"),
    ("facts", "facts", "facts"),
    ("script", "script", "long"),
    ("seeded", "seeded", "seeded"),
)
"""Of the members of each family in turn. Each kind has at least the three prompts that a finding needs."""
FAMILIES, _LARGE_FAMILY = len(_KINDS), 3
_INGREDIENTS = {"script": "multibyte", "seeded": "seed", "long": "long-output", "penalized": "penalties"}
"""A kind of witness is left out if `hunt.exclude` names its ingredient."""
_NAMES = (
    "harbor", "garden", "bridge", "castle", "forest", "market", "museum", "island", "valley", "station", "tunnel",
    "village",
)  # fmt: skip


class Options(Struct, frozen=True):
    """What the server takes in a witness."""

    logprobs: bool = True
    cold_field: str = "cache_salt"
    """The field that keeps a request from the prefix cache; empty if none is known to."""


def cache_fields(options: Options, salt: str, *, cold: bool) -> Json:
    """Requests with one salt share a cache, so a salt that was never used gives a cold prefill."""
    if options.cold_field == "cache_salt":
        return {"cache_salt": salt}
    return {options.cold_field: False} if cold and options.cold_field else {}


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

    def __init__(self, number: int, rng: Random, baseline: Baseline, caps: Hunt) -> None:
        self._number, self._rng, self._baseline, self._caps = number, rng, baseline, caps
        tokens = prompt_tokens(baseline, caps)
        # With large blocks most families span only one edge, since three blocks would leave room for few witnesses.
        if number % _SPANNING_EVERY:
            tokens = min(tokens, max(_LEAST_PROMPT, 5 * baseline.block_tokens // 4))
        largest = min(int(_PREFILL_S / 3 / baseline.prefill_s), room_of(baseline) // 3, _LARGEST_PROMPT)
        largest = min(largest, caps.max_prompt_tokens or largest)
        self._is_large = number >= 0 and number % len(_KINDS) == _LARGE_FAMILY and largest > 2 * tokens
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

    def member(self, index: int, options: Options, first_prompt_tokens: int = 0, *, plain: bool = False) -> Witness:
        """Given the length of member 0, the others are padded to end around a block's edge."""
        codes, rng, block = list(self._codes), self._rng, self._baseline.block_tokens or _USUAL_BLOCK
        changed = 0 if index < 2 else rng.randrange(1, len(codes) - 1)
        codes[changed] = self._code() if index else codes[changed]
        asked = list(dict.fromkeys([changed, len(codes) - 1, rng.randrange(len(codes))]))[:2]
        lines = (
            f"The {name} code is {code}. {more}."
            for name, code, more in zip(self._names, codes, self._fillers, strict=True)
        )
        padding = (rng.randint(-1, 1) - first_prompt_tokens) % block if first_prompt_tokens else 0
        padding = (
            padding if padding * self._baseline.prefill_s < _PREFILL_S / 2 and not self._caps.max_prompt_tokens else 0
        )
        asking = f"Give the {self._names[asked[0]]} code and the {self._names[asked[-1]]} code"
        question = f"{asking}, and nothing else."
        facts = tuple(codes[at] for at in asked)
        witness = Witness(self.MEMBERS * self._number + index, "facts", Op({}), facts, self._is_large)
        request = Request(
            temperature=0,
            max_tokens=_ANSWER_TOKENS + (0 if options.logprobs else self._baseline.reasoning_tokens),
            streamed=(self._number + index) % 2 == 0,
            wants_usage=not self._baseline.refuses("usage"),
            logprobs=ALTERNATIVES if options.logprobs else None,
        )
        kind = _KINDS[self._number % len(_KINDS)][index] if not plain else "facts"
        kind = "facts" if _INGREDIENTS.get(kind) in self._caps.exclude else kind
        kind = (
            "facts" if kind == "penalized" and (self._baseline.refuses("penalties") or not options.logprobs) else kind
        )
        if kind == "facts" and options.logprobs and options.cold_field == "cache_salt" and self._number:
            request.max_tokens = _GLANCE_TOKENS
        elif kind == "long":
            # A long reply is still being written when the KV cache fills, and so gets preempted.
            question, request.max_tokens = f"{asking}, then tell a long story about them.", _LONG_TOKENS
            request.ignore_eos, witness = (
                (self._baseline.enforces("ignore_eos") and "ignore-eos" not in self._caps.exclude) or None,
                replace(witness, kind="long", facts=()),
            )
        elif kind == "penalized":
            # The task calls for repeats, so the reply changes if it loses its penalties or gets a neighbour's.
            request.penalty, witness = PENALTY, replace(witness, kind="penalized", facts=())
            question = f"Say the {self._names[asked[0]]} code ten times."
        elif kind == "seeded":
            request.temperature, request.seed = 0.9, rng.randrange(1, 10**6)
            question, witness = "Tell a story about these places.", replace(witness, kind="seeded", facts=())
        elif kind == "script":
            known = " ".join(text.filler(rng, 6, language) for language in rng.sample(text.MULTIBYTE, 3))
            question, witness = f"Repeat exactly this: {known}", replace(witness, kind="script", facts=(known,))
            request.max_tokens, request.streamed = (request.max_tokens or 0) + _ANSWER_TOKENS, True
        request.max_tokens = min(request.max_tokens or 1, self._caps.max_tokens or 2**31)
        request.turns = [user(f"{self._title} {' '.join(lines)}{' river' * padding}\n{question}")]
        return replace(witness, op=apis.encode(request))
