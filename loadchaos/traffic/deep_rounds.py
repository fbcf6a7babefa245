"""The rounds that go deep: each has one ingredient of the family `depth`, sized from the server's pace."""

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil

from msgspec.structs import replace

from loadchaos.data.profile import Hunt, Profile, Workload
from loadchaos.traffic.ingredients.depth import LONG_REPLY_TOKENS
from loadchaos.traffic.pace import Pace
from loadchaos.traffic.sizes import LONGEST_PROMPT, room_of

DEFAULT_S = {"hunt": 600.0, "nightly": 8 * 3600.0}
_SHARE_OF_RUN = {"hunt": 1 / 4, "nightly": 1 / 30}
"""The most that one deep round may take. A night hunts only between its other rounds."""
_MARGIN = 256
"""Tokens for the template, the task and a short reply."""
_TASK_TOKENS = 64
"""About what the template and the task add to a prompt's filler."""
_SHORT_REPLY = (16, 48)
_MOST_OPEN_TOKENS = 4_000_000
"""The prompts that a round has open at once, which bounds a worker's memory."""
_LEAST_LONG_REPLY = 2200
"""A long reply must pass 2,048 tokens, where buffers and windows often end."""
_CAPPED = "the profile caps tokens"


@dataclass(frozen=True)
class DeepRound:
    """One deep round."""

    workloads: list[Workload]
    clients: int
    wave_s: float
    """How long each client takes over one request."""
    waves: int = 1
    long_prompt: int = 0
    long_output: int = 0
    cancel: float = 0
    """The share of a session's turns that are cancelled and sent again."""

    @property
    def seconds(self) -> float:
        return self.waves * self.wave_s


@dataclass(frozen=True)
class Budget:
    """The time, the caps and the ingredients that a deep round may use on a server of this pace."""

    pace: Pace
    limits: Hunt
    usable: frozenset[str]
    seconds: float
    """The time to aim for. With too little, a round has the least size at which it still tests its ingredient."""
    most_s: float
    """The time that no round may pass."""

    def clients(self, wanted: int) -> int:
        return min(wanted, self.limits.max_concurrency)

    def shares(self, shares: dict[str, float]) -> dict[str, float]:
        """Those of these further ingredients that the hunt may use."""
        return {name: share for name, share in shares.items() if name in self.usable}

    def chat(self, name: str, shares: dict[str, float], prompt_tokens: tuple[int, int] = (8, 24)) -> Workload:
        return Workload(
            "chat",
            name=name,
            api="chat" if "plain" in self.usable else "completions",
            stream=self.stream,
            max_tokens=_SHORT_REPLY,
            prompt_tokens=prompt_tokens,
            ingredients=shares,
        )

    @property
    def stream(self) -> float:
        """The share of requests that are streamed."""
        if "not-streamed" not in self.usable:
            return 1.0
        return 0.8 if "streamed" in self.usable else 0.0

    @property
    def short_reply(self) -> int:
        return _SHORT_REPLY[1] + self.pace.baseline.reasoning_tokens


def _between(least: float, value: float, most: float) -> int:
    return int(min(max(least, value), most))


def _session(budget: Budget) -> DeepRound | str:
    """Sessions of many turns and, if there is time, others of a few large results that pass the context limit."""
    deep = _sessions_of(budget, budget.clients(4))
    if budget.pace.is_slow or deep.seconds > 1.5 * budget.seconds:
        return _sessions_of(budget, budget.clients(2))
    return deep


def _sessions_of(budget: Budget, clients: int) -> DeepRound:
    pace, baseline = budget.pace, budget.pace.baseline
    room = min(room_of(baseline), budget.limits.max_prompt_tokens or 2**31, LONGEST_PROMPT)
    turns, reply = (44, 56), (8, 24)
    # Sessions stop where they are when the round ends, so it has time to spare.
    waves = turns[1] * 3 // 2
    affordable = budget.seconds / 3 / (waves * clients * baseline.prefill_s)
    result = _between(16, min(affordable, room / 2 / turns[1]), 2048)
    long = replace(
        budget.chat("session", {}),
        kind="session",
        turns=turns,
        max_tokens=reply,
        prefix_tokens=_between(256, 0.25 / baseline.prefill_s, min(room // 4, 8192)),
        result_tokens=(result // 2, result * 3 // 2),
    )
    # A turn prefills only what it adds, if the server caches prefixes.
    turn_s = pace.wave_s(clients, 40 + result, sum(reply) / 2 + baseline.reasoning_tokens / 2)
    workloads = [long]
    # The other sessions fill the context in a few turns. With a weight of 1, a client sends one of them on average
    # before it draws a long session. The weight is lower where their prefill would take too much of the round.
    filling_s = clients * pace.prefill_s(room)
    weight = min(
        1, (0.9 * budget.most_s - waves * turn_s) / filling_s, max(1 / clients, budget.seconds / 4 / filling_s)
    )
    if baseline.context and room == room_of(baseline) and weight * clients >= 1:
        workloads.append(
            replace(long, name="full-session", weight=weight, turns=(9, 12), result_tokens=(room // 7, room // 5))
        )
        turn_s += weight * filling_s / waves
    may_cancel = {"leave-early", "leave-decoding", "retry"} <= budget.usable
    return DeepRound(workloads, clients, turn_s, waves, cancel=0.1 if may_cancel else 0.0)


def _whole_context(budget: Budget) -> DeepRound | str:
    room = room_of(budget.pace.baseline)
    longest = min(max(room - _MARGIN - budget.short_reply, room // 2), LONGEST_PROMPT)
    if longest > (budget.limits.max_prompt_tokens or longest):
        return _CAPPED
    clients = budget.clients(2)
    wave_s = budget.pace.wave_s(clients, longest * 0.7, budget.short_reply)
    waves = max(4 // clients, int(budget.seconds / wave_s))
    return DeepRound([budget.chat("whole-context", {"whole-context": 1})], clients, wave_s, waves, long_prompt=longest)


def _long_replies(budget: Budget) -> DeepRound | str:
    pace, clients = budget.pace, budget.clients(2 if budget.pace.is_slow else 6)
    most = min(room_of(pace.baseline) - 2 * _MARGIN, 16_384)
    if most < LONG_REPLY_TOKENS:
        return f"the context leaves no room for a reply of {LONG_REPLY_TOKENS:,} tokens"
    most = min(most, budget.limits.max_tokens or most)
    if most < LONG_REPLY_TOKENS:
        return _CAPPED
    # Where time is short, the round gives up clients and not length, but two replies always run side by side.
    while clients > 2 and _LEAST_LONG_REPLY * pace.gap_s(clients) > 2 * budget.seconds:
        clients -= 1
    tokens = _between(_LEAST_LONG_REPLY, budget.seconds / pace.gap_s(clients), most)
    shares = {"long-replies": 1} | budget.shares({"ignore-eos": 1, "multibyte": 1})
    return DeepRound(
        [budget.chat("long-replies", shares)], clients, pace.wave_s(clients, 100, tokens), long_output=tokens
    )


def _overfill_cache(budget: Budget) -> DeepRound | str:
    baseline, limits = budget.pace.baseline, budget.limits
    largest = min(room_of(baseline) * 7 // 8, LONGEST_PROMPT)
    if baseline.kv_tokens:
        clients, prompt, growth = _outgrow_cache(budget, largest)
    else:
        clients, prompt, growth = _outgrow_slots(budget, largest)
    if clients < 2:
        return "it takes two requests at once"
    if clients * prompt > _MOST_OPEN_TOKENS:
        return f"it would take over {_MOST_OPEN_TOKENS:,} tokens of prompts at once"
    if prompt > (limits.max_prompt_tokens or prompt) or growth > (limits.max_tokens or growth):
        return _CAPPED
    # Where the running requests cannot fill the cache, further waves do, and it evicts.
    waves = max(1, ceil(baseline.kv_tokens / (clients * (prompt + growth))))
    workload = budget.chat("overfill-cache", {"overfill-cache": 1} | budget.shares({"ignore-eos": 1}))
    return DeepRound([workload], clients, budget.pace.wave_s(clients, prompt, growth), waves, prompt, growth)


def _outgrow_cache(budget: Budget, largest: int) -> tuple[int, int, int]:
    """The clients, and the prompt and reply of each, for a cache of known size.

    A server may admit a prompt only if it fits. So the prompts nearly fill the cache, and it is full before the
    replies are half written.
    """
    baseline = budget.pace.baseline
    needed = ceil(1.2 * baseline.kv_tokens / largest)
    # Three slots are left to witnesses, which then arrive last and so are the first to be preempted.
    wanted = max(2, min((baseline.slots or 8) - 3, 16))
    clients = budget.clients(min(max(needed, wanted), baseline.slots or 2**31))
    share = baseline.kv_tokens // clients
    # Longer replies leave more room for a wrong guess at the prompts' tokens, but make the round longer.
    growth = _between(0.12 * share, budget.seconds / 2 / budget.pace.gap_s(clients), 0.35 * share)
    growth = _between(32, growth, min(1024, largest // 3))
    # Replies that may end early cannot be relied on to fill the rest.
    prompt = share - growth // 2 - _TASK_TOKENS if "ignore-eos" in budget.usable else share * 1.1
    return clients, _between(16, prompt, largest - growth), growth


def _outgrow_slots(budget: Budget, largest: int) -> tuple[int, int, int]:
    """The same for a cache of unknown size, which holds one context if the slots share it, or else one for each."""
    pace, baseline = budget.pace, budget.pace.baseline
    clients = budget.clients(baseline.slots)
    growth = _between(32, budget.seconds / 3 / pace.gap_s(clients), min(1024, largest // 8))
    affordable = min(budget.seconds * 2 / 3 / baseline.prefill_s, _MOST_OPEN_TOKENS)
    return clients, _between(1.05 * baseline.context / clients, affordable / clients, largest - growth), growth


def _cancelled_prefills(budget: Budget) -> DeepRound | str:
    pace, baseline, clients = budget.pace, budget.pace.baseline, budget.clients(3 if budget.pace.is_slow else 8)
    most = min(room_of(baseline) // 2, 65_536)
    # A prefill has to last a while for a cancel to land in it.
    tokens = _between(1024 if pace.prefill_s(4096) > 1 else 4096, 0.25 / pace.prefill_s(4096) * 4096, most)
    if tokens > (budget.limits.max_prompt_tokens or tokens):
        return _CAPPED
    cancelled = budget.chat("cancelled-prefills", {"cancelled-prefills": 1}, (tokens * 3 // 4, tokens))
    wave_s = pace.wave_s(1, tokens, budget.short_reply / 3)
    waves = max(ceil(12 / clients), int(budget.seconds / wave_s))
    # A reply that goes on beside the prefills takes a token of each step, so that their chunks end inside a block.
    longer = None if pace.is_slow else (48, 96)
    bystander = budget.chat("bystander", {})
    workloads = [cancelled, replace(bystander, weight=0.6, max_tokens=longer or bystander.max_tokens)]
    if "retry" in budget.usable:
        # What a cancel leaves in the cache shows only when its prompt comes again. These are long enough to be split
        # at the end of a step, and short enough for one wrong block to move a reply.
        lengths = min(tokens, 400), min(tokens, 1200)
        retried = replace(budget.chat("retried-prefills", {"retry": 1}, lengths), max_tokens=(8, 16))
        workloads.append(replace(retried, weight=1 if pace.is_slow else 3, stream=1 if budget.stream else 0))
    return DeepRound(workloads, clients, wave_s, waves)


ROUNDS: dict[str, Callable[[Budget], DeepRound | str]] = {
    "overfill-cache": _overfill_cache,
    "session": _session,
    "cancelled-prefills": _cancelled_prefills,
    "long-replies": _long_replies,
    "whole-context": _whole_context,
}
"""Each gives its round, or the reason why there can be none. A hunt first takes them in this order."""


def run_seconds(profile: Profile) -> float:
    return profile.load.duration or DEFAULT_S.get(profile.mode, DEFAULT_S["hunt"])


def longest_round_s(profile: Profile) -> float:
    return run_seconds(profile) * _SHARE_OF_RUN.get(profile.mode, _SHARE_OF_RUN["hunt"])


def obstacle(name: str, profile: Profile, pace: Pace, usable: frozenset[str]) -> str:
    """Why this run can have no round of a deep ingredient; empty if it can."""
    if usable.isdisjoint({"plain", "completions"}):
        return "it needs `plain` or `completions`"
    least = ROUNDS[name](Budget(pace, profile.hunt, usable, 0, longest_round_s(profile)))
    if isinstance(least, str):
        return least
    times = least.seconds / longest_round_s(profile)
    if times <= 1:
        return ""
    minutes = ceil(times * run_seconds(profile) / 60)
    return f"its round takes this server about {least.seconds:,.0f} s, which needs a --duration of {minutes}m"
