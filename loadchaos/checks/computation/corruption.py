"""Silent corruption: witnesses under load are compared with references that were computed alone and uncached.

Before the load come the references, some repeats on the idle server, and gentle load, which measures the noise. Under
load, each witness shows or lacks each sign (`witness_signs.py`). Too many of one sign raise a suspicion
(`witness_suspicion.py`), and repeats with no other load then prove or excuse it. What stays open is a doubt.
"""

from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import replace as with_fields

from msgspec.structs import replace

from loadchaos.checks.computation.witness_conditions import CONDITIONS, PREEMPTION, Conditions
from loadchaos.checks.computation.witness_named import new_symptom, same_mark
from loadchaos.checks.computation.witness_signs import (
    CHANGED,
    EXPLAINED_BY,
    LOGPROBS,
    LOST_FACT,
    LOST_SEED,
    SIGNS,
    Comparison,
    Habits,
    Sign,
    compare,
    recalls,
    spread_of,
)
from loadchaos.checks.computation.witness_suspicion import (
    LEAST_PROMPTS,
    LEAST_REPEATS,
    WINDOW,
    Seen,
    Suspicion,
    needs_of,
    proven_needs,
    weigh,
)
from loadchaos.data import events
from loadchaos.data.coverage import Check, Coverage
from loadchaos.data.events import Event, Witness, Witnessed
from loadchaos.data.exchange import Exchange
from loadchaos.data.finding import Confidence, Key, Reference, SentOp, Symptom
from loadchaos.data.questions import DoesItNeedThisRound, IsItRepeatable, Question, SendMoreWitnesses
from loadchaos.data.stats import wilson
from loadchaos.judge import noise
from loadchaos.judge.check import (
    Excused,
    LaterEvidence,
    Occurrence,
    Said,
    ServerCheck,
    Standing,
    covered,
)
from loadchaos.judge.deviation import deviation, first_not_greedy, words_in_common
from loadchaos.judge.view import View

MATCHES = Check(
    "Replies under load match those computed with no other load", "corruption", "no load ran for long enough"
)

_DEVIATIONS_PER_PROMPT = 2
"""A prompt may repeat its own noise, so it is dropped after two deviations of one sign."""
_LEAST_REFERENCES = 3
_MOST_REFERENCES = 60
_MOST_FOLLOW_UPS = 4
_IDLE_JUMPS = 2
"""If this many repeats on the idle server shift by a large amount, the server does not repeat its logprobs."""
_BLINDING_SHARE, _BLINDING_SHARE_OF_LONG = 0.1, 0.3
"""With the limit capped and this share of all shifts large, a common fault cannot be told from noise.

The second holds where all witnesses reason to the end, since each token is another chance of a rare jump.
"""
_MOST_NAMED_KINDS, _NAMED_EXAMPLES = 200, 3
"""These bound the memory of the symptoms that may account for a deviation."""
_NOISE = "noise"
"""The cause of the warning for that."""


def _exchange_of(reference: Reference | None) -> Exchange | None:
    return reference.exchange if reference else None


def _key_of(occurrence: Occurrence) -> str:
    return occurrence.request.row.key if occurrence.request else ""


class Corruption(ServerCheck):
    reads = (
        events.Referenced, Witnessed, events.WitnessResent, events.FollowUpEnded, events.RepeatsEnded,
        events.WitnessesLeftOut, events.Scraped, events.Finished, events.Ended, events.ActionBegan, events.ActionEnded,
    )  # fmt: skip

    def __init__(self, view: View) -> None:
        super().__init__(view)
        self.floor, self._conditions = noise.Floor(), Conditions(view)
        self._references: dict[int, tuple[Witness, Exchange]] = {}
        self._habits, self._recalled = Habits(is_greedy=True, recalls=False), deque[bool](maxlen=_MOST_REFERENCES)
        self._gentle: Counter[tuple[Sign, bool]] = Counter()
        self._idle: dict[int, Exchange] = {}
        """The last repeat of each witness on the idle server."""
        self._idle_jumps = 0
        self._seed_repeated: list[bool] = []
        self._recent: deque[Seen] = deque(maxlen=WINDOW)
        self._compared = 0
        self._deviations: Counter[tuple[int, Sign]] = Counter()
        self._suspicions: dict[Sign, Suspicion] = {}
        self._repeating: Suspicion | None = None
        self._proven: dict[Sign, Symptom] = {}
        """The signs that are errors, each with a symptom of its finding."""
        self._excused: set[Sign] = set()
        self._unreported: set[str] = set()
        """The requests that deviated, and have so far been neither filed nor excused."""
        self._varies_alone = False
        self._doubts: dict[str, str] = {}
        """By the cause of a warning, why it keeps the run from passing."""
        self._named: dict[Key, list[Symptom]] = {}
        """The first few symptoms of each kind that the checks of single replies have had."""
        self._lead_round = 0
        self._left_out = ""
        self._follow_ups = 0
        self.is_suspicious = False
        """A witness has lately deviated by more than noise usually does."""
        self.leads = 0
        """How many have done so, for no known finding."""
        self.last_lead: Witness | None = None

    def usable(self) -> list[Witness]:
        """The witnesses that have a reference and have not been dropped."""
        dropped = set()
        for (number, sign), count in self._deviations.items():
            # Noise changes long reasoning nearly every time, and such a witness still shows a wrong fact.
            has_facts = self._habits.recalls and number in self._references and self._references[number][0].facts
            if count >= _DEVIATIONS_PER_PROMPT and not (sign is CHANGED and has_facts):
                dropped.add(number)
        return [
            witness
            for witness, _ in self._references.values()
            if witness.id not in dropped and not (witness.kind == "seeded" and LOST_SEED in self._excused)
        ]

    def has_deviated(self, witness: Witness) -> bool:
        return any((witness.id, sign) in self._deviations for sign in SIGNS)

    @property
    def recalls_facts(self) -> bool:
        return self._habits.recalls

    @property
    def has_suspicion(self) -> bool:
        return bool(self._suspicions)

    def take(self, event: Event) -> Iterator[Said]:
        match event:
            case events.Ended():
                for symptom in event.symptoms:
                    self._note_named(symptom)
            case events.ActionBegan() | events.ActionEnded() if "weights" in self.view.windows.changes_of(event.key):
                self._references.clear()
                self._idle.clear()
            case events.Referenced():
                self._add_reference(event.witness, event.exchange)
            case Witnessed():
                yield from self._take_witness(event)
            case events.WitnessResent():
                self._conditions.learn_cache(event.trials)
            case events.RepeatsEnded():
                yield from self._end_repeats()
            case events.FollowUpEnded():
                self._follow_ups, self.is_suspicious = self._follow_ups + 1, False
            case events.WitnessesLeftOut():
                self._left_out = event.why
            case events.Scraped():
                self._conditions.read_counters(event)
            case events.Finished():
                yield from self._finish(event.at)

    def _note_named(self, symptom: Symptom) -> None:
        key = symptom.code, symptom.cause
        if key in self._named or len(self._named) < _MOST_NAMED_KINDS:
            examples = self._named.setdefault(key, [])
            if len(examples) < _NAMED_EXAMPLES:
                examples.append(symptom)

    def _add_reference(self, witness: Witness, exchange: Exchange) -> None:
        self._references[witness.id] = witness, exchange
        if len(self._references) > _MOST_REFERENCES:
            del self._references[next(iter(self._references))]
        if witness.kind != "facts":
            return
        # A default repetition penalty, or a model that answers badly, shows in the references too.
        is_recalled = recalls(witness, exchange)
        if is_recalled is not None:
            self._recalled.append(is_recalled)
        self._habits = with_fields(
            self._habits,
            is_greedy=self._habits.is_greedy and not first_not_greedy(exchange),
            recalls=len(self._recalled) >= _LEAST_REFERENCES and all(self._recalled) and LOST_FACT not in self._excused,
        )

    def _take_witness(self, event: Witnessed) -> Iterator[Said]:
        request = next((sent for sent in reversed(self.view.traffic.ended) if sent.row.key == event.key), None)
        if request is None or request.row.outcome != "completed":
            return
        exchange, witness = event.response.exchange(request.op, request.row), event.witness
        _, reference = self._references.get(witness.id, (None, None))
        if reference and reference.row.replica != exchange.row.replica:
            return  # Replicas may differ in their hardware or their version.
        if self.view.windows.changed_weights(since=(reference or exchange).row.sent):
            return  # It may have been computed with other weights than its reference, or with two.
        spread = spread_of(witness, reference)
        limit = self.floor.limits[spread]
        found = compare(witness, reference, exchange, self._habits, limit)
        if event.company == "idle" and reference:
            self._take_idle(witness, reference, exchange)
        elif event.company == "gentle":
            if found.shift is not None:
                self.floor.add(spread, found.shift)
            self._gentle.update((sign, bool(words)) for sign, words in found.signs.items())
        elif event.company == "alone":
            self._take_repeat(event, exchange, found, limit)
        elif event.company == "load":
            held_to = Reference(reference, limit) if reference else None
            yield from self._take_under_load(event, request, exchange, held_to, found)

    def _take_idle(self, witness: Witness, reference: Exchange, exchange: Exchange) -> None:
        """What varies before any load is not held against the load."""
        if witness.kind == "seeded":
            self._seed_repeated.append(deviation(reference, exchange).same_text)
            if 2 * sum(self._seed_repeated) < len(self._seed_repeated):
                self._excused.add(LOST_SEED)
            else:
                self._excused.discard(LOST_SEED)
            return
        # Repeats are held against each other, since a faulty cache may have been read by all but the reference.
        earlier = self._idle.get(witness.id)
        if earlier and (deviation(earlier, exchange).shift or 0) > noise.LARGE:
            self._idle_jumps += 1
        self._idle[witness.id] = exchange
        if self._idle_jumps >= _IDLE_JUMPS:
            self._excuse(LOGPROBS)
            self._varies_alone = True

    def _take_under_load(
        self, event: Witnessed, request: SentOp, exchange: Exchange, reference: Reference | None, found: Comparison
    ) -> Iterator[Said]:
        witness = event.witness
        dropped = {sign for sign in found.signs if self._deviations[witness.id, sign] >= _DEVIATIONS_PER_PROMPT}
        if any(words for sign, words in found.signs.items() if sign in self._excused):
            yield Excused("varies-alone")
        signs = {sign: words for sign, words in found.signs.items() if sign not in self._excused | dropped}
        if not signs or dropped - {CHANGED}:
            if any(words for sign, words in found.signs.items() if sign not in self._excused):
                yield Excused("batching-noise")
            return
        deviant, named = next((sign for sign, words in signs.items() if words), None), None
        if deviant:
            named = self._name(_exchange_of(reference), exchange)
        if named and any(code == named.code for code, _ in self._named):
            yield Excused("effect-of-another")
            return
        conditions = self._conditions.note(event, exchange, frozenset(found.of_answer - dropped))
        shown = {sign: bool(words) for sign, words in signs.items()}
        seen = Seen(witness, found.shift, reference.limit if reference else self.floor.limit, shown, conditions)
        self._compared += 1
        self._recent.append(seen)
        for suspicion in self._suspicions.values():
            suspicion.add(seen)
        if deviant:
            symptom = Symptom("corruption", deviant.cause, "", deviant.promise, signs[deviant], where="content")
            seen.occurrence = Occurrence(symptom, exchange.row.end or 0, request, exchange, reference=reference)
            seen.named = named
            if reference:
                seen.words_in_common = words_in_common(reference.exchange, exchange)
            yield from self._deviates(seen, seen.occurrence, deviant)

    def _name(self, reference: Exchange | None, exchange: Exchange) -> Symptom | None:
        """The symptom by which a check of single replies accounts for a deviation."""
        known = [symptom for examples in self._named.values() for symptom in examples]
        return new_symptom(self.view, reference, exchange) or same_mark(known, reference, exchange)

    def _proof_of(self, sign: Sign) -> Symptom | None:
        """A symptom of the finding that a witness with this sign belongs to."""
        for cause in (sign, *EXPLAINED_BY.get(sign, ())):
            if cause in self._proven:
                return self._proven[cause]
        return None

    def _deviates(self, seen: Seen, occurrence: Occurrence, sign: Sign) -> Iterator[Said]:
        proof = self._proof_of(sign)
        # Noise changes texts too, so under another sign's finding a changed text is no further occurrence.
        if proof and (sign is not CHANGED or CHANGED in self._proven):
            occurrence.symptom = replace(proof, seen=occurrence.symptom.seen)
            yield occurrence
            yield LaterEvidence(occurrence.key, needs=proven_needs(sign, self._recent))
        elif proof:
            yield Excused("effect-of-another")
        else:
            self._suspect(seen, occurrence, sign)

    def _suspect(self, seen: Seen, occurrence: Occurrence, sign: Sign) -> None:
        """A deviation that no finding explains. Enough of them raise a suspicion."""
        self._unreported.add(_key_of(occurrence))
        occurrence.traffic = self.view.evidence(occurrence.at, _key_of(occurrence))
        if seen.witness.id in self._references:
            self._deviations[seen.witness.id, sign] += 1
        if sign.tolerated is not None and (sign is not LOGPROBS or seen.ratio > 2):
            self.is_suspicious, self.leads, self.last_lead = True, self.leads + 1, seen.witness
            self._lead_round = self.view.round.number
        if sign not in self._suspicions:
            suspicion = self._weigh(sign)
            if suspicion:
                self._suspicions[sign] = suspicion

    def _weigh(self, sign: Sign) -> Suspicion | None:
        share = sign.tolerated
        if share is None:
            changed, same = self._gentle[sign, True], self._gentle[sign, False]
            _, share = wilson(changed, changed + same)
        return weigh(sign, self._recent, share, self._compared / WINDOW)

    def _to_repeat(self) -> list[Suspicion]:
        """The suspicions with deviants that have not been repeated yet, the most telling sign first."""
        suspicions = (self._suspicions[sign] for sign in SIGNS if sign in self._suspicions)
        return [suspicion for suspicion in suspicions if len(suspicion.deviants) > suspicion.asked_at_count]

    def _next_to_repeat(self) -> Suspicion | None:
        return next(iter(self._to_repeat()), None)

    def questions(self, now: float) -> Iterator[Question]:
        if not self.view.round.load_ended:
            return
        if self.leads and self._lead_round == self.view.round.number:
            yield DoesItNeedThisRound()
        # Witnesses alone do not fill the KV cache, so they could not bring back what took a preemption.
        if (
            self.is_suspicious
            and not self._suspicions
            and self._follow_ups < _MOST_FOLLOW_UPS
            and any(seen.occurrence and PREEMPTION not in seen.conditions for seen in self._recent)
        ):
            yield SendMoreWitnesses()
        for suspicion in self._to_repeat():
            if suspicion.sign not in self._suspicions:
                continue  # The answer to an earlier question has explained it.
            sent = {
                seen.witness.id: (seen.witness, seen.occurrence.request.op)
                for seen in suspicion.deviants
                if seen.occurrence and seen.occurrence.request
            }
            yield IsItRepeatable(
                list(sent.values())[-LEAST_PROMPTS:],
                suspicion.needed - suspicion.repeats,
                LEAST_REPEATS,
                suspicion.new_prompts_needed,
            )

    def _take_repeat(self, event: Witnessed, exchange: Exchange, found: Comparison, limit: float) -> None:
        """Repeats are held against each other, and not against the reference: a poisoned cache is wrong every time."""
        self._repeating = suspicion = self._repeating or self._next_to_repeat()
        if suspicion is None:
            return
        witness, is_wrong = event.witness, bool(found.signs.get(suspicion.sign))
        if witness.id < 0 and all(seen.witness.id != witness.id for seen in suspicion.deviants):
            if suspicion.sign in found.signs:
                suspicion.new_prompts += 1
            if is_wrong:
                suspicion.new_wrong += 1
            return
        anchor, was_wrong = suspicion.anchors.setdefault((witness.id, event.manner), (exchange, is_wrong))
        if anchor is exchange:
            if is_wrong and witness.id >= 0:
                suspicion.wrong_alone[event.manner] += 1
            return
        suspicion.repeats += 1
        if suspicion.sign is LOST_FACT:
            # A server may word each reply anew, even alone, and still owe the facts.
            differs = is_wrong != was_wrong
        else:
            habits = with_fields(self._habits, is_greedy=False, recalls=False)
            turned_wrong = event.manner == "cold" and is_wrong and not was_wrong
            differs = turned_wrong or any(compare(witness, anchor, exchange, habits, limit).signs.values())
        if differs:
            suspicion.unrepeatable += 1

    def _excuse(self, sign: Sign) -> None:
        self._excused.add(sign)
        self._habits = with_fields(
            self._habits,
            recalls=self._habits.recalls and sign is not LOST_FACT,
            repeats_logprobs=self._habits.repeats_logprobs and sign is not LOGPROBS,
        )

    def _end_repeats(self) -> Iterator[Said]:
        """The repeats excuse the suspicion or prove it. If they were too few for either, it stays."""
        suspicion = self._repeating or self._next_to_repeat()
        if suspicion is None:
            return
        suspicion.asked_at_count = len(suspicion.deviants)
        self._repeating, self.is_suspicious = None, False
        if suspicion.varies_alone or suspicion.is_the_models_own:
            yield from self._dismiss(suspicion)
        elif self._has_enough_repeats(suspicion):
            yield from self._confirm(suspicion)
        else:
            return
        self._deviations.clear()
        for sign in list(self._suspicions):
            if sign is suspicion.sign or self._proof_of(sign):
                del self._suspicions[sign]

    def _has_enough_repeats(self, suspicion: Suspicion) -> bool:
        needed = suspicion.needed
        # Where the gauges show one engine, there is no rare replica for many repeats to find.
        if self.view.gauges_show("live-gauge") and self.view.profile.target.replicas == 1:
            needed = LEAST_REPEATS
        return suspicion.repeats >= needed and not suspicion.new_prompts_needed

    def _dismiss(self, suspicion: Suspicion) -> Iterator[Said]:
        # A server that ignores seeds, and a model that misreads a fact, show that sign and no other.
        if all(seen.witness.kind == "seeded" for seen in suspicion.deviants):
            self._excuse(LOST_SEED)
        else:
            self._excuse(suspicion.sign)
            if suspicion.sign not in (LOST_FACT, CHANGED):
                self._varies_alone = True
        self._settle(suspicion)
        for _ in suspicion.deviants:
            yield Excused("varies-alone")

    def _confirm(self, suspicion: Suspicion) -> Iterator[Said]:
        agreeing = suspicion.repeats - suspicion.unrepeatable
        agreed = f"With no other load, {agreeing} of {suspicion.repeats} repeats agreed with each other."
        if suspicion.may_be_near_ties:
            self._doubts[suspicion.sign.cause] = (
                "greedy replies change more often under load than under gentle load, and without logprobs a fault "
                "cannot be told from batching noise; a server that returns logprobs would settle it"
            )
            yield from self._file(suspicion, "hint", f"{agreed} The texts part too late to rule out near ties.")
        else:
            yield from self._file(suspicion, "certain", agreed)

    def _settle(self, suspicion: Suspicion) -> None:
        self._unreported -= {_key_of(seen.occurrence) for seen in suspicion.deviants if seen.occurrence}

    def _file(self, suspicion: Suspicion, confidence: Confidence, control: str) -> Iterator[Said]:
        sign, wrong = suspicion.sign, suspicion.wrong_alone
        yield from self._named_deviants(suspicion, confidence)
        if any(not seen.signs for seen in suspicion.deviants):
            rest = self._weigh(sign)
            if rest is None:
                self._doubts.pop(sign.cause, None)
                return
            suspicion.deviants, suspicion.out_of = rest.deviants, rest.out_of
        title = f"{sign.title}; it needs {' and '.join(needs_of(suspicion, self._recent)) or 'load'}"
        if wrong["cold"]:
            control += " They stay wrong even uncached, so the damage lasts."
        elif wrong["warm"]:
            control += " It stays wrong on a cache hit, so the cache holds a wrong entry."
        for seen in suspicion.deviants:
            occurrence = seen.occurrence
            if occurrence:
                occurrence.symptom = replace(occurrence.symptom, title=title, confidence=confidence)
                yield occurrence
                self._proven[sign] = occurrence.symptom
        self._settle(suspicion)
        counts = f"{len(suspicion.deviants)} of {suspicion.out_of + suspicion.clean_since} test requests deviated."
        yield LaterEvidence(("corruption", sign.cause), f"{counts} {control}", needs=proven_needs(sign, self._recent))

    def _named_deviants(self, suspicion: Suspicion, confidence: Confidence) -> Iterator[Said]:
        """Deviants that a check of single replies names are its finding, for which the repeats were the control."""
        names = [seen.named for seen in suspicion.deviants if seen.named]
        for seen in suspicion.deviants:
            occurrence = seen.occurrence
            if occurrence is None or occurrence.exchange is None:
                continue
            reference = _exchange_of(occurrence.reference)
            if seen.named:
                self._note_named(seen.named)
                yield with_fields(occurrence, symptom=replace(seen.named, confidence=confidence))
            elif same_mark(names, reference, occurrence.exchange) or self._name(reference, occurrence.exchange):
                yield Excused("effect-of-another")
            else:
                continue
            self._unreported.discard(_key_of(occurrence))
            seen.signs = {}

    def _finish(self, at: float) -> Iterator[Said]:
        for suspicion in self._suspicions.values():
            self._doubts[suspicion.sign.cause] = (
                "test requests deviated under load, and too few could be repeated with no other load to confirm or "
                "excuse that; a longer --duration would settle it"
            )
            yield from self._file(suspicion, "hint", "The run ended before it could be checked with no other load.")
        self._suspicions = {}
        for _ in self._unreported:
            yield Excused("batching-noise")
        self._unreported.clear()
        yield from self._doubt_if_blind(at)

    def _doubt_if_blind(self, at: float) -> Iterator[Said]:
        compared = [seen for seen in self._recent if seen.shift is not None]
        short = [seen for seen in compared if seen.witness.reasoning != "whole"]
        shifts = [*self.floor.usual_shifts, *(seen.shift or 0 for seen in short or compared)]
        large = len([shift for shift in shifts if shift > noise.LARGE])
        share = _BLINDING_SHARE if self.floor.has_short_replies else _BLINDING_SHARE_OF_LONG
        is_blind = self.floor.limit >= noise.MOST_LIMIT and large >= max(LEAST_PROMPTS, share * len(shifts))
        if is_blind and LOGPROBS not in self._excused and not self._proof_of(LOGPROBS):
            self._doubts[_NOISE] = (
                "logprobs move so far under gentle load that a fault cannot be told from noise; a run of the same "
                "build in float32, or with batch-invariant kernels, would settle it"
            )
            title, promise = "Logprobs move a great deal even under gentle load", LOGPROBS.promise
            seen = f"a likely token's logprob moved by over {noise.LARGE:.2g} in {large} of {len(shifts)} test requests"
            yield Occurrence(Symptom("corruption", _NOISE, title, promise, seen, "hint"), at, traffic=[])

    def _blind_signs(self) -> set[Sign]:
        """A text that gentle load already changes half of the time cannot show a fault."""
        if self._gentle[CHANGED, True] >= self._gentle[CHANGED, False] and CHANGED not in self._proven:
            return self._excused | {CHANGED}
        return self._excused

    def _why_untested(self) -> str:
        if not self.view.profile.probes:
            return "the profile has probes: false"
        if self._left_out or not self._compared:
            return self._left_out
        if self._conditions.count("", blind=()):
            return "replies vary too much, even with little or no other load, for a wrong one to show"
        return (
            f"only the reasoning of {self._compared:,} test requests could be compared, and no answer; "
            "give a longer --duration, or let requests turn thinking off"
        )

    def coverage(self) -> Iterator[Coverage]:
        blind = self._blind_signs()
        entry = covered(MATCHES, self._conditions.count("", blind), self._why_untested())
        if entry.judged and self._conditions.count("", blind=blind | {LOST_FACT, CHANGED}):
            entry.note = f"a shift of more than {self.floor.limit:.2g} in a logprob would have been seen"
        elif entry.judged and self._conditions.count("", blind=blind | {LOST_FACT}):
            entry.note = "without usable logprobs, only a changed text would have been seen"
        elif entry.judged:
            entry.note = "only a wrong fact would have been seen in an answer"
        yield entry
        for name, why_not in CONDITIONS.items():
            check = Check(f"Replies are computed rightly after {name}", "corruption", why_not)
            yield covered(check, self._conditions.count(name, blind), "" if entry.judged else entry.why)

    def doubts(self, standing: Standing) -> Iterator[str]:
        for cause, doubt in self._doubts.items():
            if ("corruption", cause) not in standing.accepted:
                yield f"{doubt}. To accept that, add a rule for the `corruption` warning under `findings`"

    def caveats(self) -> Iterator[str]:
        if self._varies_alone:
            yield "Replies vary even with no other load, as with unlike replicas. Corruption could hide in that."
        elif self.floor.limit >= noise.MOST_LIMIT and _NOISE not in self._doubts:
            yield "Some logprobs move a great deal even under gentle load, so only a gross fault would show in them."
