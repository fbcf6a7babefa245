"""A prefix cache that stops reusing what it has room to keep.

Eviction, replicas, checkpoints and templates all cause misses in a healthy server. So misses under load only raise
a question, and the idle server's answer decides.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import repeat

from loadchaos.checks.cache.figures import CacheFigures, empties_the_cache
from loadchaos.checks.cache.hits import SOME_SHARE, hit, reuses_all
from loadchaos.checks.cache.reuse import Reuse
from loadchaos.data import events
from loadchaos.data.baseline import PrefixCache
from loadchaos.data.coverage import Check, Coverage
from loadchaos.data.events import Event, PrefixesResent, PrefixTrial
from loadchaos.data.finding import Confidence, SentOp, Symptom
from loadchaos.data.questions import DoesItStillCache, Question
from loadchaos.judge.check import (
    Chance,
    Excused,
    Measurements,
    Occurrence,
    Said,
    ServerCheck,
    covered,
)
from loadchaos.judge.rates import Kind, kind_of
from loadchaos.judge.view import View

REUSES = Check(
    "The prefix cache reuses what it has room to keep",
    "cache-miss",
    "no request started like an earlier one; run the `agents` profile",
)
ONE_CACHE_TRIALS = 10
"""With two or more replicas and no affinity, this many new prefixes all hit at once less than once in 1,000 times."""
_REPEATED = 3
"""Fewer misses than this raise no question."""
_LEAST_SENDS, _SENDS_PER_USUAL = 4, 3
"""A prefix must miss this often, and this many times as often as at the start, to count as never reused."""
_ROOM_SHARE = 0.5
"""A prefix had room if all the traffic since its last use fills at most this share of the stated cache."""
_COUNTED_SHARE = 0.8
"""By the counters, the load missed if all its hits are under this share of what the turns with room were owed."""
_TIME_SHARE, _LEAST_PREFILL_S = 0.05, 5.0
"""The experiments may take this share of the run, and a prompt that is prefilled this quickly is always affordable."""
_MOST_KEPT = 200
_PROMISE = "A prefix that was just computed is reused while the cache has room for it."
_TITLES = {
    "never": "The prefix cache has stopped working",
    "repeat": "The prefix cache does not reuse some prompts, even when they are repeated",
    "load": "The prefix cache loses prefixes under load, though it has room for them",
}


@dataclass
class _Misses:
    """Those since the last experiment."""

    count: int = 0
    """The requests that were not seen to hit."""
    shown: int = 0
    """Those of them that were seen to miss."""
    first: Occurrence | None = None
    with_room: list[Occurrence] = field(default_factory=list)
    unkept: Counter[Kind] = field(default_factory=Counter)
    """Further misses with room, which are only counted."""
    suspect: Reuse | None = None
    """The one to send again: the longest that is affordable, and one that had room if there is any."""
    suspect_rank: tuple[bool, int] = (False, 0)


class Cache(ServerCheck):
    reads = (*CacheFigures.reads, PrefixesResent, events.Finished)

    def __init__(self, view: View) -> None:
        super().__init__(view)
        self.figures, self._misses = CacheFigures(view), _Misses()
        self._has_blamed = False
        self._judged = self._shared = self._owed_with_room = self._hits_before = 0
        self._next_at = 0.0
        self._replica = ""
        self._has_several = False
        self._workloads_with_hits: set[str] = set()

    def take(self, event: Event) -> Iterable[Said]:
        reuse = self.figures.take(event)
        match event:
            case events.Sent():
                pass
            case events.Ended(row=row):
                self._replica = self._replica or row.replica
                if row.replica not in ("", self._replica):
                    self._has_several = True
                if reuse:
                    return self._note(reuse)
            case events.Scraped(gauges=gauges) if gauges:
                if gauges.of_router or max(gauges.caches, gauges.prompt_counters) > 1:
                    self._has_several = True
            case events.RoundBegan():
                self._owed_with_room, self._hits_before = 0, self.figures.counted_hits
            case PrefixesResent():
                return self._take_answer(event)
            case events.Finished():
                return self._let_go()
            case _ if empties_the_cache(event, self.view):
                excused, self._next_at = self._let_go(), 0.0
                if isinstance(event, events.ReplayBegan):
                    self._has_blamed = False
                return excused
        return ()

    def _take_answer(self, answer: PrefixesResent) -> Iterable[Said]:
        blamed = self._conclude(answer)
        self._judged += self._misses.count
        self._next_at = answer.at + (answer.at - answer.began) / _TIME_SHARE
        if not blamed:
            return self._let_go()
        self._has_blamed, self._misses = True, _Misses()
        return blamed

    def _let_go(self) -> Iterable[Said]:
        """No trial will hold the misses so far against the server."""
        shown, self._misses = self._misses.shown, _Misses()
        return repeat(Excused("effect-of-another" if self._has_blamed else "cache-eviction"), shown)

    def measure(self, into: Measurements) -> None:
        into.cache = self.figures.result()

    @property
    def _cache(self) -> PrefixCache | None:
        """The cache, if its hits were regular enough at the start to hold the server to them."""
        cache = self.view.baseline.cache
        return cache if cache and cache.misses_first else None

    def _note(self, reuse: Reuse) -> Iterator[Said]:
        self._shared += 1
        cache, row = self._cache, reuse.request.row
        if not cache or not reuse.owed or row.outcome != "completed":
            return
        had_room = self._had_room(reuse, cache)
        if had_room:
            self._owed_with_room += reuse.owed
            yield Chance(REUSES.name, reuse.request)
        if reuse.is_hit:
            self._judged += 1
            self._workloads_with_hits.add(row.workload)
        elif reuse.is_hit is False or cache.source != "usage":
            self._keep_miss(reuse, cache, had_room=had_room)
            self._rank_as_suspect(reuse, had_room=had_room)

    def _keep_miss(self, reuse: Reuse, cache: PrefixCache, *, had_room: bool) -> None:
        misses, row = self._misses, reuse.request.row
        misses.count += 1
        if reuse.is_hit is False:
            misses.shown += 1
        symptom = self._symptom("load", _describe(reuse, cache))
        miss = Occurrence(symptom, row.end or row.sent, reuse.request, traffic=[])
        if misses.first is None or (had_room and not misses.with_room):
            miss.traffic = self.view.evidence(miss.at, row.key)
            misses.first = misses.first or miss
        if had_room and len(misses.with_room) < _MOST_KEPT:
            misses.with_room.append(miss)
        elif had_room:
            misses.unkept[kind_of(reuse.request)] += 1

    def _rank_as_suspect(self, reuse: Reuse, *, had_room: bool) -> None:
        misses, row = self._misses, reuse.request.row
        affordable_s = max(_LEAST_PREFILL_S, _TIME_SHARE * (row.end or row.sent))
        is_affordable = row.prompt_tokens <= affordable_s / self.view.baseline.prefill_s
        rank = had_room, row.prompt_tokens
        if reuse.rivals is not None and is_affordable and rank > misses.suspect_rank:
            misses.suspect, misses.suspect_rank = reuse, rank

    def _had_room(self, reuse: Reuse, cache: PrefixCache) -> bool:
        """Only one paged cache of a stated size can be known to have room. llama.cpp keeps a prompt for each slot."""
        baseline = self.view.baseline
        is_one = not self._has_several and self.view.gauges.sees_all and self.view.profile.target.replicas == 1
        is_known = is_one and baseline.block_tokens > 0 and not baseline.shared and cache.misses_first == 1
        return is_known and reuse.rivals is not None and reuse.rivals <= _ROOM_SHARE * baseline.kv_tokens

    def _missed_with_room(self, cache: PrefixCache) -> bool:
        if len(self._misses.with_room) < _REPEATED or not self._misses.suspect_rank[0] or self._has_several:
            return False
        if self.view.gauges.last and self.view.gauges.last.cache_queried and not self.figures.counters_are_ours:
            return False
        hits = self.figures.counted_hits - self._hits_before
        return cache.source == "usage" or (cache.source == "metrics" and hits < _COUNTED_SHARE * self._owed_with_room)

    def _least_sends(self, cache: PrefixCache) -> int:
        return max(_LEAST_SENDS, 1 + max(_SENDS_PER_USUAL, self.view.profile.target.replicas) * cache.misses_first)

    def questions(self, now: float) -> Iterator[Question]:
        cache, misses, view = self._cache, self._misses, self.view
        if not cache or not view.round.load_ended or misses.count < _REPEATED or now < self._next_at:
            return
        if self._has_blamed:
            return
        op = misses.suspect.request.op if misses.suspect else None
        # A workload that has never had a hit may have turned the cache off with a field of its own.
        if op and cache.source == "usage" and op.workload not in self._workloads_with_hits:
            op = None
        yield DoesItStillCache(op, self.figures.reuses.slack, self._least_sends(cache), self._missed_with_room(cache))

    def _conclude(self, answer: PrefixesResent) -> list[Occurrence]:
        cache, misses, slack = self._cache, self._misses, self.figures.reuses.slack
        if not cache or not misses.first or not answer.new:
            return []
        source, turn, least = cache.source, answer.turn, self._least_sends(cache)
        at_once = [bool(hit(trial, source)) and len(trial.sends) == 2 for trial in answer.new]
        if hit(answer.new[0], source, SOME_SHARE) is False and len(answer.new[0].sends) >= least:
            return [self._missed_idle("never", misses.first, "a new prefix", answer.new[0])]
        if turn and reuses_all(turn, source, slack) is False and len(turn.sends) > least:
            return [self._missed_idle("repeat", misses.first, "such a prompt", turn)]
        if any(hit(trial, source) and len(trial.sends) > 2 for trial in answer.new):
            self._has_several = True  # A hit that takes several sends shows replicas with no affinity.
        is_one_cache = all(at_once) and len(at_once) >= ONE_CACHE_TRIALS
        # If the same two turns hit when alone, neither the template nor a checkpoint explains their miss.
        hits_alone = turn and len(turn.sends) == 2 and reuses_all(turn, source, slack)
        if not (is_one_cache and hits_alone and self._missed_with_room(cache)):
            return []
        if source != "usage":
            return misses.with_room[:1]  # The counters do not tell which of the requests missed.
        misses.with_room[-1].more = misses.unkept
        return misses.with_room

    def _missed_idle(self, cause: str, first: Occurrence, what: str, trial: PrefixTrial) -> Occurrence:
        last = trial.sends[-1]
        cached = last.row.cached_tokens or last.counted
        if last.row.prompt_tokens:
            what += f" of {last.row.prompt_tokens:,} tokens"
        outcome = "computed it anew each time"
        if cached:
            outcome = f"reused only {cached:,} of them"
        seen = (
            f"{self._misses.count:,} requests were not seen to reuse their prefix; then {what} was sent "
            f"{len(trial.sends)} times to the idle server, which {outcome}"
        )
        traffic: list[SentOp] = self.view.evidence(self.view.round.sending_ended or first.at)
        return Occurrence(self._symptom(cause, seen), first.at, traffic=_joined(first.traffic or [], traffic))

    def _symptom(self, cause: str, seen: str) -> Symptom:
        is_demanded = any(slo.min_cache_hit_rate for slo in self.view.profile.slo)
        confidence: Confidence = "certain" if is_demanded else "hint"
        return Symptom("cache-miss", cause, _TITLES[cause], _PROMISE, seen, confidence, check=REUSES.name)

    def coverage(self) -> Iterator[Coverage]:
        why_not = ""
        if not self.view.profile.probes:
            why_not = "the profile has probes: false"
        elif self.view.baseline.cache and not self._cache:
            why_not = "hits came irregularly at the start, as they do with replicas that have no affinity"
        elif self._shared and not self._cache:
            why_not = "no prefix was seen to be reused at the start, by token counts, metrics or first-token times"
        elif self._shared:
            why_not = "too few requests that shared a long enough prefix were completed"
        yield covered(REUSES, self._judged, why_not)


def _joined(earlier: list[SentOp], later: list[SentOp]) -> list[SentOp]:
    """The traffic before the first miss holds the cause, and a replay needs the misses that followed as well."""
    requests = [*earlier, *later]
    if earlier:
        requests = [request for request in requests if request.row.round == earlier[-1].row.round]
    by_key = {request.row.key: request for request in requests}
    return sorted(by_key.values(), key=lambda request: request.row.sent)


def _describe(reuse: Reuse, cache: PrefixCache) -> str:
    row = reuse.request.row
    reused = "the server's counters show far fewer hits than such turns were due"
    if cache.source == "usage":
        reused = f"only {row.cached_tokens or 0:,} came from the cache"
    return (
        f"a turn repeated the {reuse.reusable:,} tokens of the one before, with at most {reuse.rivals or 0:,} tokens "
        f"of traffic in between, and {reused}; with no other load, the same two turns hit"
    )
