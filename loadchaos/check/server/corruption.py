"""Silent corruption: witnesses under load are compared with references that were computed alone and uncached."""

from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import ceil

from msgspec.structs import replace

from loadchaos.check.reply.deviation import first_not_greedy
from loadchaos.check.server import noise
from loadchaos.check.server.ledger import Occurrence
from loadchaos.check.server.state import ServerCheck, State, covered
from loadchaos.check.server.witness_signs import LOGPROBS, SIGNS, Habits, Sign, compare, recalls
from loadchaos.data import events
from loadchaos.data.coverage import Check, Coverage
from loadchaos.data.events import Event, Witness, Witnessed
from loadchaos.data.exchange import Exchange
from loadchaos.data.finding import Confidence, Reference, SentOp, Symptom
from loadchaos.data.questions import IsItRepeatable, Question, SendMoreWitnesses
from loadchaos.data.stats import wilson

MATCHES = Check(
    "Replies under load match those computed with no other load", "corruption", "no load ran for long enough"
)
_PREEMPTION = "a preemption"
CONDITIONS = {
    "a cache hit": "the server reported no cache hit for any test request",
    "a cancel": "no client left while a test request ran",
    "a cancel and retry": "no test request was cancelled and sent again; that needs time, and chaos.cancel above 0",
    _PREEMPTION: "the server's preemption counter did not rise while a test request ran; hunt tries to make it",
    "another adapter": "the server lists no adapter of the model",
}
"""What a fault may need besides load, each with the usual reason why no witness met it."""

_WINDOW = 400
"""Only so many of the latest witnesses are weighed, so that a fault which starts late in a night is not diluted."""
_LEAST_PROMPTS, _DEVIATIONS_PER_PROMPT = 3, 2
"""A prompt repeats its own noise. So it is given up after two deviations, and three prompts must agree."""
_LEAST_REFERENCES = 3
_MOST_REFERENCES = 60
_CLEAN_REPEATS, _LEAST_REPEATS, _MOST_REPEATS = 5, 10, 100
"""Alone, enough repeats are sent to expect five deviations at the rate seen under load, within these bounds."""
_EXCUSING_SHARE = 1 / 3
"""Load is not the cause if repeats with no load deviate at this share of the rate under load, or of one in two."""
_MOST_FOLLOW_UPS = 4
_NEAR_S = 1.0
"""A cancel or a preemption this long before a witness may still have touched it."""


@dataclass
class _Seen:
    """One witness under load."""

    witness: Witness
    shift: float | None
    signs: dict[Sign, bool]
    conditions: frozenset[str]
    end: float
    occurrence: Occurrence | None = None
    """Kept only where it deviates."""


@dataclass
class _Suspicion:
    """More deviations than noise explains. It becomes an error once the server proves repeatable alone."""

    sign: Sign
    deviants: list[_Seen]
    out_of: int
    repeats: int = 0
    unrepeatable: int = 0
    anchors: dict[tuple[int, str], Exchange] = field(default_factory=dict)
    wrong_alone: Counter[str] = field(default_factory=Counter)
    asked_at_count: int = 0

    @property
    def needed(self) -> int:
        return max(_LEAST_REPEATS, min(_MOST_REPEATS, ceil(_CLEAN_REPEATS * self.out_of / len(self.deviants))))


class Corruption(ServerCheck):
    reads = (
        events.Referenced, Witnessed, events.FollowUpEnded, events.RepeatsEnded, events.WitnessesLeftOut,
        events.Scraped, events.Finished,
    )  # fmt: skip

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self.limit = noise.limit_for([])
        self._references: dict[int, tuple[Witness, Exchange]] = {}
        self._habits, self._recalled = Habits(is_greedy=True, recalls=False), list[bool]()
        self._gentle_shifts: list[float] = []
        self._gentle: Counter[tuple[Sign, bool]] = Counter()
        self._recent: deque[_Seen] = deque(maxlen=_WINDOW)
        self._deviations: Counter[int] = Counter()
        self._suspicion: _Suspicion | None = None
        self._proven: dict[Sign, str] = {}
        """The signs that are errors, each with its finding's title."""
        self._excused: set[Sign] = set()
        self._judged: Counter[str] = Counter()
        self._left_out = ""
        self._preempted, self._preempted_at, self._scraped_at = 0.0, -float("inf"), 0.0
        self._follow_ups = 0
        self.is_suspicious = False
        """A witness has lately deviated by more than noise usually does."""
        self.leads = 0
        """How many have done so, for no known finding."""

    def usable(self) -> list[Witness]:
        """The witnesses that have a reference and have not been given up."""
        return [each for each, _ in self._references.values() if self._deviations[each.id] < _DEVIATIONS_PER_PROMPT]

    def has_deviated(self, witness: Witness) -> bool:
        return self._deviations[witness.id] > 0

    @property
    def recalls_facts(self) -> bool:
        return self._habits.recalls

    def take(self, event: Event) -> None:
        match event:
            case events.Referenced():
                self._add_reference(event.witness, event.exchange)
            case Witnessed():
                self._take_witness(event)
            case events.RepeatsEnded() if self._suspicion:
                self._suspicion.asked_at_count, self.is_suspicious = len(self._suspicion.deviants), False
                self._conclude(self._suspicion)
            case events.FollowUpEnded():
                self._follow_ups, self.is_suspicious = self._follow_ups + 1, False
            case events.WitnessesLeftOut():
                self._left_out = event.why
            case events.Scraped() if event.gauges and event.gauges.preempted is not None:
                if event.gauges.preempted > self._preempted and self.state.round.began.number:
                    self._note_preemption(event.at)
                self._preempted, self._scraped_at = event.gauges.preempted, event.at
            case events.Finished() if suspicion := self._suspicion:
                self._file(suspicion, "hint", "The run ended before it could be checked with no other load.")

    def _note_preemption(self, at: float) -> None:
        """The counter is read after the fact, so the witnesses that ended since the last reading may have met it."""
        self._preempted_at = at
        for seen in self._recent:
            if seen.end > self._scraped_at and _PREEMPTION not in seen.conditions:
                seen.conditions |= {_PREEMPTION}
                self._judged[_PREEMPTION] += bool(seen.signs)

    def _add_reference(self, witness: Witness, exchange: Exchange) -> None:
        self._references[witness.id] = witness, exchange
        if len(self._references) > _MOST_REFERENCES:
            del self._references[next(iter(self._references))]
        # A default repetition penalty, or a model that answers badly, shows in the references too.
        is_greedy = self._habits.is_greedy and not (witness.kind == "facts" and first_not_greedy(exchange))
        self._recalled = [
            *self._recalled[-_MOST_REFERENCES:],
            *([recalls(witness, exchange)] * (witness.kind == "facts")),
        ]
        self._habits = Habits(is_greedy, len(self._recalled) >= _LEAST_REFERENCES and all(self._recalled))

    def _take_witness(self, event: Witnessed) -> None:
        request = next((each for each in reversed(self.state.traffic.ended) if each.row.key == event.key), None)
        if request is None or request.row.outcome != "completed":
            return
        exchange, witness = event.response.exchange(request.op, request.row), event.witness
        reference = self._references[witness.id][1] if witness.id in self._references else None
        if reference and reference.row.replica != exchange.row.replica:
            return  # Replicas may differ in their hardware or their version.
        shift, signs = compare(witness, reference, exchange, self._habits, self.limit)
        if event.company == "gentle":
            self._gentle_shifts += [] if shift is None else [shift]
            self._gentle.update((sign, bool(seen)) for sign, seen in signs.items())
            self.limit = noise.limit_for(self._gentle_shifts)
        elif event.company == "alone" and self._suspicion:
            self._repeat(self._suspicion, event, exchange, bool(signs.get(self._suspicion.sign)))
        elif event.company == "load" and self._deviations[witness.id] < _DEVIATIONS_PER_PROMPT:
            signs = {sign: seen for sign, seen in signs.items() if sign not in self._excused}
            shown = {sign: bool(words) for sign, words in signs.items()}
            seen = _Seen(witness, shift, shown, self._conditions(event, exchange), exchange.row.end or 0)
            self._judged.update(["", *seen.conditions] if signs else [])
            self._recent.append(seen)
            if deviant := next((sign for sign, words in signs.items() if words), None):
                self._deviates(seen, deviant, signs[deviant], request, exchange, reference)

    def _conditions(self, event: Witnessed, exchange: Exchange) -> frozenset[str]:
        usage, since = exchange.reply.usage, exchange.row.sent - _NEAR_S
        cached = usage.cached_tokens if usage else None
        met = {
            # The template alone may hit, so a hit is a quarter of the prompt or more.
            "a cache hit": event.manner != "cold" if cached is None else 4 * cached > exchange.row.prompt_tokens,
            "a cancel": any(each.row.left for each in self.state.traffic.since(since)),
            "a cancel and retry": event.manner == "retry",
            _PREEMPTION: self._preempted_at > since,
            "another adapter": event.manner == "adapter",
        }
        return frozenset(name for name, holds in met.items() if holds)

    def _deviates(
        self, seen: _Seen, sign: Sign, words: str, request: SentOp, exchange: Exchange, reference: Exchange | None
    ) -> None:
        ledger, at = self.state.ledger, exchange.row.end or 0
        symptom = Symptom("corruption", sign.cause, self._proven.get(sign, ""), sign.promise, words, where="content")
        seen.occurrence = Occurrence(
            symptom, at, request, exchange, reference=Reference(reference, self.limit) if reference else None
        )
        if sign in self._proven:
            ledger.add(seen.occurrence)
            return
        seen.occurrence.traffic = ledger.evidence(at, request.row.key)
        if seen.witness.id in self._references:
            self._deviations[seen.witness.id] += 1
        if sign.tolerated is not None and (sign is not LOGPROBS or (seen.shift or 0) > 2 * self.limit):
            self.is_suspicious, self.leads = True, self.leads + 1
        if self._suspicion and self._suspicion.sign is sign:
            self._suspicion.deviants = [*self._suspicion.deviants[-_WINDOW:], seen]
        self._suspicion = self._suspicion or self._weigh(sign)

    def _weigh(self, sign: Sign) -> _Suspicion | None:
        """A fault that needs a rare condition would be lost among all witnesses, so each condition is weighed too."""
        for condition in ("", *CONDITIONS):
            peers = [
                each for each in self._recent if sign in each.signs and (not condition or condition in each.conditions)
            ]
            for deviants, share in self._deviants(sign, peers):
                if len({each.witness.id for each in deviants}) >= _LEAST_PROMPTS and noise.is_too_many(
                    len(deviants), len(peers), share, self._judged[""] / _WINDOW
                ):
                    return _Suspicion(sign, deviants, len(peers))
        return None

    def _deviants(self, sign: Sign, peers: list[_Seen]) -> Iterator[tuple[list[_Seen], float]]:
        """Those of the peers that deviate, with the share of healthy witnesses that may."""
        deviants, gentle = [each for each in peers if each.signs[sign]], self._gentle
        if sign is not LOGPROBS:
            yield deviants, sign.tolerated or wilson(gentle[sign, True], gentle[sign, True] + gentle[sign, False])[1]
        for multiple, share in noise.TAIL if sign is LOGPROBS and deviants else ():
            tolerated = noise.tolerated_share([each.shift or 0 for each in peers], self.limit, multiple, share)
            yield [each for each in deviants if (each.shift or 0) > multiple * self.limit], tolerated

    def questions(self, now: float) -> Iterator[Question]:
        if not self.state.round.load_ended:
            return
        # Witnesses alone do not fill the KV cache, so they could not bring back what took a preemption.
        if (
            self.is_suspicious
            and not self._suspicion
            and self._follow_ups < _MOST_FOLLOW_UPS
            and any(each.occurrence and _PREEMPTION not in each.conditions for each in self._recent)
        ):
            yield SendMoreWitnesses()
        if (suspicion := self._suspicion) and len(suspicion.deviants) > suspicion.asked_at_count:
            sent = {
                each.witness.id: (each.witness, each.occurrence.request.op)
                for each in suspicion.deviants
                if each.occurrence and each.occurrence.request
            }
            yield IsItRepeatable(
                list(sent.values())[-_LEAST_PROMPTS:], suspicion.needed - suspicion.repeats, _LEAST_REPEATS
            )

    @property
    def has_suspicion(self) -> bool:
        return self._suspicion is not None

    def _repeat(self, suspicion: _Suspicion, event: Witnessed, exchange: Exchange, is_wrong: bool) -> None:
        """Repeats are held against each other, and not against the reference: a poisoned cache is wrong every time."""
        anchor = suspicion.anchors.setdefault((event.witness.id, event.manner), exchange)
        if anchor is exchange:
            suspicion.wrong_alone[event.manner] += is_wrong
            return
        _, signs = compare(event.witness, anchor, exchange, Habits(is_greedy=False, recalls=False), self.limit)
        suspicion.repeats += 1
        suspicion.unrepeatable += any(signs.values()) or (
            is_wrong and event.manner == "cold" and not suspicion.wrong_alone["cold"]
        )

    def _conclude(self, suspicion: _Suspicion) -> None:
        rate, repeats = len(suspicion.deviants) / suspicion.out_of, suspicion.repeats
        # Where the gauges show one engine, there is no rare replica for many repeats to find.
        is_one_engine = self.state.gauges_show("live-gauge") and self.state.profile.target.replicas == 1
        if suspicion.unrepeatable and suspicion.unrepeatable >= _EXCUSING_SHARE * min(rate, 0.5) * repeats:
            self._excused.add(suspicion.sign)
            self._deviations.clear()
        elif repeats >= (_LEAST_REPEATS if is_one_engine else suspicion.needed):
            alone = (
                f"With no other load, {repeats - suspicion.unrepeatable} of {repeats} repeats agreed with each other."
            )
            self._file(suspicion, "certain", alone)
            self._deviations.clear()
        else:
            return
        self._suspicion = None

    def _needs(self, suspicion: _Suspicion) -> list[str]:
        """The conditions that every deviant met, where enough witnesses without them were clean for that to tell."""
        deviants, peers = suspicion.deviants, [each for each in self._recent if suspicion.sign in each.signs]
        needs = []
        for name in CONDITIONS:
            share = sum(name in each.conditions for each in peers) / max(1, len(peers))
            if all(name in each.conditions for each in deviants) and share ** len(deviants) < 0.05:
                needs.append(name)
        if suspicion.wrong_alone["warm"] and not suspicion.wrong_alone["cold"] and "a cache hit" not in needs:
            needs.append("a cache hit")
        return [name for name in needs if name != "a cancel" or "a cancel and retry" not in needs]

    def _file(self, suspicion: _Suspicion, confidence: Confidence, control: str) -> None:
        sign, needs, wrong = suspicion.sign, self._needs(suspicion), suspicion.wrong_alone
        title = f"{sign.title}; it needs {' and '.join(needs) or 'load'}"
        if wrong["cold"]:
            control += " They stay wrong even uncached, so the damage lasts."
        elif wrong["warm"]:
            control += " It stays wrong on a cache hit, so the cache holds a wrong entry."
        for each in suspicion.deviants:
            if occurrence := each.occurrence:
                occurrence.symptom = replace(occurrence.symptom, title=title, confidence=confidence)
                self.state.ledger.add(occurrence)
        counts = (
            f"{len(suspicion.deviants)} of {max(suspicion.out_of, len(suspicion.deviants))} test requests deviated."
        )
        case = self.state.ledger.cases["corruption", sign.cause]
        self.state.ledger.rule(case, case.severity, f"{counts} {control}")
        self._proven[sign] = title

    def coverage(self) -> Iterator[Coverage]:
        why = self._left_out if self.state.profile.probes else "the profile has probes: false"
        entry = covered(MATCHES, self._judged[""], why)
        if entry.judged and self._gentle_shifts and LOGPROBS not in self._excused:
            entry.note = f"a shift of more than {self.limit:.2g} in a logprob would have been seen"
        elif entry.judged:
            entry.note = "without usable logprobs, only a changed text would have been seen"
        yield entry
        for name, why_not in CONDITIONS.items():
            check = Check(f"Replies are computed rightly after {name}", "corruption", why_not)
            yield covered(check, self._judged[name], "" if entry.judged else entry.why)

    def caveats(self) -> Iterator[str]:
        if self._excused & {sign for sign in SIGNS if sign.tolerated is not None}:
            yield "Replies vary even with no other load, as with unlike replicas. Corruption could hide in that."
        elif self.limit >= noise.MOST_LIMIT:
            yield "Logprobs move a great deal even under gentle load. A fault may be the cause, or may hide in that."
