"""What it shows when the idle server is sent one prefix several times."""

from math import gcd

from loadchaos.data.baseline import CacheSource, PrefixCache
from loadchaos.data.events import PrefixSend, PrefixTrial
from loadchaos.data.record import Gauges

TAIL_TOKENS = 64
"""The end of a prompt that the next turn need not repeat: the template's opening of the reply, with room to spare."""
_HIT_SHARE = 0.5
"""A send is a hit if it saves this share of what the first send had to compute."""
SOME_SHARE = 0.25
"""A cache with coarse steps, or one that drops a block from each hit, may save only this share and still work."""
_CLEAR_TIMES, _CLEAR_S = 3, 0.05
"""Times tell only if a prefill takes this many short requests' waits and this long, so that jitter cannot hide it."""
_SAME_TIME = 0.8
"""A send that takes this share of the first one's time has saved nothing."""


def wait_s(send: PrefixSend) -> float:
    return (send.row.first or send.row.end or 0) - send.row.sent


def cached(send: PrefixSend, source: CacheSource) -> int | None:
    """vLLM and SGLang may leave out a count of 0, so a usage without one is a miss."""
    if source == "usage" and send.row.prompt_tokens:
        return send.row.cached_tokens or 0
    if source == "metrics":
        return send.counted
    return None


def queried_between(before: Gauges, after: Gauges) -> float:
    """The tokens that were looked up in the cache. SGLang's counter of hits appears only with the first hit."""
    so_far = before.cache_queried
    if before.cache_hit is None:
        so_far = before.prompted
    return (after.cache_queried or 0) - (so_far or 0)


def owed(prompt_tokens: int, slack: int) -> int:
    """The least that a healthy cache returns of a prompt that it holds, if its hits fall short by up to `slack`."""
    return max(0, prompt_tokens - TAIL_TOKENS - slack)


def _is_clear(seconds: float, trial: PrefixTrial) -> bool:
    return seconds >= max(_CLEAR_TIMES * trial.short_s, trial.short_s + _CLEAR_S)


def hit(trial: PrefixTrial, source: CacheSource, share: float = _HIT_SHARE) -> bool | None:
    """Whether the last send reused this share of the prefix, or by times half of it; None if that cannot be told."""
    if len(trial.sends) < 2 or any(send.row.outcome != "completed" for send in trial.sends):
        return None
    first, last = trial.sends[0], trial.sends[-1]
    if source == "times":
        # The quickest of the earlier sends stands for a miss, since a delay can only add to a time.
        cold_s, warm_s = min(map(wait_s, trial.sends[:-1])), wait_s(last)
        if _is_clear(cold_s, trial) and cold_s - warm_s >= _HIT_SHARE * (cold_s - trial.short_s):
            return True
        if _is_clear(warm_s, trial) and warm_s >= _SAME_TIME * wait_s(first):
            return False
        return None
    before, after = cached(first, source) or 0, cached(last, source)
    if after is None:
        return None
    return after > before and after - before >= share * (first.row.prompt_tokens - before)


def hit_source(trial: PrefixTrial, share: float = _HIT_SHARE) -> CacheSource | None:
    """The best source by which the last send was a hit. Times count only where the server counts nothing."""
    last = trial.sends[-1]
    sources: list[CacheSource] = ["usage", "metrics"]
    if not last.row.cached_tokens and last.counted is None:
        sources.append("times")
    return next((source for source in sources if hit(trial, source, share)), None)


def learned(trials: list[PrefixTrial]) -> PrefixCache | None:
    """The cache that these trials show. The first of them ended with a hit, or else there is none."""
    source = hit_source(trials[0])
    if source is None:
        return None
    sends, cold, warm = len(trials[0].sends), trials[0].sends[0], trials[0].sends[-1]
    is_regular = all(hit(trial, source) and len(trial.sends) == sends for trial in trials)
    if source == "times" and not (is_regular and len(trials) > 1):
        return None  # One slow first send looks like a cache too.
    step = gcd(*(cached(trial.sends[-1], source) or 0 for trial in trials))
    saved_s = max(0.0, wait_s(cold) - wait_s(warm)) / (cached(warm, source) or trials[0].words)
    # The longer prefix stands out more from the jitter of first-token times.
    words = trials[-1 if source == "times" else 0].words
    hits = [trial.sends[-1] for trial in trials if source != "times" and hit(trial, source)]
    shortfall = max((send.row.prompt_tokens - (cached(send, source) or 0) for send in hits), default=0)
    return PrefixCache(source, words, step, sends - 1 if is_regular else 0, saved_s, max(0, shortfall))


def reuses_all(trial: PrefixTrial, source: CacheSource, slack: int) -> bool | None:
    """Whether the last send reused the whole prompt of the one before it; None if that cannot be told."""
    is_hit = hit(trial, source)
    if source == "times" or is_hit is None:
        return is_hit
    least = owed(trial.sends[-2].row.prompt_tokens, slack)
    if not least:
        return is_hit or None  # The prompt is too short to be owed anything, so a miss tells nothing.
    return (cached(trial.sends[-1], source) or 0) >= least
