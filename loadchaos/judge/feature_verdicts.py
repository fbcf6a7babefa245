"""The verdict on a feature: does the server enforce it, only accept it, or refuse it?

`weigh` is a pure function of a `FeatureTried`, which holds the trials and controls that were sent, and of the baseline
before them. It returns a `Verdict`, or the requests that are `Needed` before there can be one. The baseline sends what
is needed and asks again, until it gets a verdict. The judge asks once, with the event that is in the history, so a
stored run is held to today's rule.

Each rule below therefore reads like a procedure, but only looks at what is already there: "if fewer than three trials
were sent, they are needed; if none shows the feature, it has no effect; ...".
"""

import heapq
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from loadchaos import apis
from loadchaos.apis import constraints
from loadchaos.data.baseline import Baseline, Feature
from loadchaos.data.events import FeatureTried
from loadchaos.data.exchange import Exchange, clip, describe_failure
from loadchaos.data.op import Op
from loadchaos.traffic import features, known, past_turns, salts
from loadchaos.traffic.features import FEATURES, Attempt
from loadchaos.traffic.per_api import baseline_on, unqualified

_QUICK_S, _USUAL_TOKENS = 0.5, 16
"""A server that answers a usual trial this quickly gets more trials, since they cost so little."""
_SLOW_TRIES = 2
"""A slower server starts with at most this many trials."""
_DOUBTFUL_TRIES = 10
"""Where the model sometimes does it unaided, a feature must work this many times in a row; half that if it is slow."""
_CONTROLS_AFTER_A_MISS = 4
"""A trial that missed suggests that the others were the model's choice, so this many times as many controls go out."""
_LUCKY_REPEATS = 2
"""One success among failures may be the model's luck. It gets two repeats, since a fault may spoil one."""
_DEFIANT_TRIES, _DEFIANT_REPEATS = 4, 2
"""How many requests ask the model to break a format, and how often a breach must then come again."""
_UNFORCED_TRIES = 3
"""A token may have no text of its own, so this many must fail to fill a reply."""
_PAST_THE_END_TOKENS, _PAST_THE_END_SHARE = 16, 0.25
"""How far a reply must outlast its control. Greedy replies drift, so a long one gets a wider margin."""
_SENDS_FOR_A_HIT = 3
_UNPROMISED_SALTS = 5
"""A cache that ignores salts, and hits at random, passes for one that heeds so many once in 1,000 runs at most."""
ENFORCED, NO_EFFECT = Feature("enforced"), Feature("accepted", "the server takes it, to no effect")
_DEFIED = Feature("accepted", "the model keeps to it only until it is asked not to")


@dataclass(frozen=True)
class Verdict:
    feature: Feature
    bound: Sequence[Exchange] = ()
    """The trials that are bound by an enforced feature. If it failed in one of them, that is a symptom."""


@dataclass(frozen=True)
class Needed:
    """The requests that must be sent, side by side, before there can be a verdict."""

    trials: Sequence[Op] = ()
    controls: Sequence[Op] = ()
    repeat_of: Exchange | None = None
    """The earlier trial that the only one of `trials` repeats."""
    is_new_form: bool = False
    """No trial like these has been sent, so the earlier ones do not show that the server takes them."""
    may_end_early: bool = False
    """Any one of the trials may settle the verdict, so none should be queued behind the others."""
    if_out_of_time: "Needed | None" = None
    """A cheaper way to a verdict."""
    so_far: Feature | None = None
    """Set if the trials so far speak against the feature. It is the verdict if no more are ever sent."""


def weigh(tried: FeatureTried, of_model: Baseline) -> Verdict | Needed:
    """`of_model` is the baseline of the model that was tried, on its own API."""
    name, api = unqualified(tried.name)
    baseline = baseline_on(of_model, api) if api else of_model
    if tried.brought_server_down:
        return Verdict(Feature("refused", "it brought the server down"))
    if name in apis.APIS and (tried.exchanges or tried.failed):
        return _by_first_request(tried)
    if name not in FEATURES or FEATURES[name].trial is None:
        return Needed()
    if name in apis.APIS[baseline.api].lacks:
        return Verdict(Feature("absent", f"the {apis.APIS[baseline.api].title} API has no field for it"))

    on_own_api = of_model.features.get(name)
    failed_on_own_api = api is not None and on_own_api is not None and on_own_api.support == "accepted"
    seen = _Seen(name, baseline, tried, failed_on_own_api)
    if name in constraints.KINDS and not baseline.constraint_style:
        return _in_any_style(seen)
    if tried.refusals:
        return _refused(tried.refusals[0])
    if name == "penalties" and baseline.refuses(name):
        return Verdict(baseline.features[name])  # Its trial would be sent without the fields that are refused.
    if name == "strict" and not (baseline.enforces("tool_named") or baseline.enforces("tool_required")):
        return _accepted("no call could be forced, to try it on")
    if differs := FEATURES[name].differs:
        return _against_control(seen, differs)
    return _OWN_RULES.get(name, _by_replies)(seen)


def verdict_on(tried: FeatureTried, of_model: Baseline) -> Feature | None:
    """The feature's entry in the baseline, now that no more trials will be sent. None if nothing is known of it.

    Where the trials do not suffice, what was known before them stands, unless it is an `enforced` that they belie.
    """
    found = weigh(tried, of_model)
    if isinstance(found, Verdict):
        return found.feature
    before = of_model.features.get(tried.name)
    if found.so_far and (before is None or before.support == "enforced"):
        return found.so_far
    return before


def telling_trials(tried: FeatureTried) -> list[Exchange]:
    """The served trials in the form that was tried last. Earlier forms only found out how to ask for the feature."""

    def form(trial: Exchange) -> tuple[object, bool]:
        promises = apis.promises_of(trial.op)
        return promises.constraint, bool(promises.logit_bias)

    return [trial for trial in tried.exchanges if form(trial) == form(tried.exchanges[-1])]


def is_served(exchange: Exchange) -> bool:
    return exchange.row.outcome == "completed"


@dataclass(frozen=True)
class _Seen:
    """One feature's trials, with the baseline as it holds on their API."""

    name: str
    baseline: Baseline
    tried: FeatureTried
    failed_on_own_api: bool = False
    """This is a further API, and the model did not show the feature on its first."""

    def with_repeats(self) -> list[Exchange]:
        """Trials that went side by side keep the order in which they were asked for, whichever left first."""
        return list(heapq.merge(self.tried.exchanges, self.tried.failed, key=lambda trial: trial.row.sent))

    def sent(self) -> list[Exchange]:
        """The trials in the order of sending, served or not, without their repeats."""
        originals = [trial for trial in self.with_repeats() if trial.row.key not in self.tried.repeats]
        return [trial for trial in originals if not features.is_token_probe(self.name, trial.op, self.baseline)]

    def repeats_of(self, original: Exchange) -> list[Exchange]:
        return [trial for trial in self.with_repeats() if self.tried.repeats.get(trial.row.key) == original.row.key]

    def only(self, is_kept: Callable[[Op], bool], baseline: Baseline | None = None) -> "_Seen":
        """The same, with only some of the trials."""

        def kept(trials: list[Exchange]) -> list[Exchange]:
            return [trial for trial in trials if is_kept(trial.op)]

        tried = self.tried
        part = replace(tried, exchanges=kept(tried.exchanges), failed=kept(tried.failed), refusals=kept(tried.refusals))
        return _Seen(self.name, baseline or self.baseline, part, self.failed_on_own_api)

    def works(self, exchange: Exchange) -> bool | None:
        """None if the request was not served, or its reply was over too soon to tell."""
        return FEATURES[self.name].works(exchange) if is_served(exchange) else None

    def any_works(self, exchanges: list[Exchange]) -> bool:
        return any(self.works(exchange) for exchange in exchanges)

    def any_misses(self, exchanges: list[Exchange]) -> bool:
        return any(self.works(exchange) is False for exchange in exchanges)

    def trial(self, number: int = 0) -> Op:
        return features.trial(self.name, number, self.baseline)[0]

    def trials(self, start: int, stop: int) -> list[Op]:
        return [self.trial(number) for number in range(start, stop)]

    def controls(self, start: int = 0, stop: int = 1) -> list[Op]:
        """Empty for a feature that has no control."""
        controls = [features.trial(self.name, number, self.baseline)[1] for number in range(start, stop)]
        return [control for control in controls if control]

    @property
    def is_quick(self) -> bool:
        baseline = self.baseline
        return baseline.ttft_s + baseline.gap_s * (_USUAL_TOKENS + baseline.reasoning_tokens / 2) < _QUICK_S

    @property
    def first_count(self) -> int:
        """How many trials are sent at the start."""
        tries = FEATURES[self.name].tries
        return tries if self.is_quick else min(_SLOW_TRIES, tries)


def _accepted(why: str) -> Verdict:
    return Verdict(Feature("accepted", why))


def _refused(refusal: Exchange) -> Verdict:
    error = refusal.reply.error
    return Verdict(Feature("refused", clip(error.message, 300) if error else "every trial failed"))


def _repeat(trial: Exchange) -> Needed:
    return Needed([trial.op], repeat_of=trial)


def _by_first_request(tried: FeatureTried) -> Verdict:
    """The feature of having an API takes one answer."""
    if tried.exchanges:
        return Verdict(ENFORCED)
    failure = tried.failed[0]
    words = describe_failure(failure) if failure.reply.error or failure.trouble else "no reply in its shape"
    return Verdict(Feature("absent", f"{apis.path_of(failure.op.api)} is not served ({words})"))


def _by_replies(seen: _Seen) -> Verdict | Needed:
    """For a feature that a single reply can show. It must show, and the model must not be the reason."""
    trials = [trial for trial in seen.sent() if not features.is_defiant(trial.op)]
    if len(trials) < seen.first_count:
        return Needed(seen.trials(len(trials), seen.first_count), seen.controls(), is_new_form=True)
    if not seen.any_works(trials):
        return _never_shown(seen, trials)

    bound = [trial for trial in trials if is_served(trial)]
    if FEATURES[seen.name].control:
        found = _not_by_choice(seen, trials)
        if isinstance(found, Needed) or found.feature != ENFORCED:
            return found
        bound = list(found.bound)
    return _when_defied(seen) or Verdict(ENFORCED, bound)


def _never_shown(seen: _Seen, trials: list[Exchange]) -> Verdict | Needed:
    """Further trials go alone, since a fault that needs neighbours must not pass for a missing feature."""
    count = seen.first_count
    ended_too_soon = not seen.any_misses(trials[:count])
    # A model that could not show a feature on the server's first API is not given more chances on the others.
    has_more_chances = FEATURES[seen.name].tries > 1 and not (ended_too_soon and seen.failed_on_own_api)
    most = 2 * count if seen.is_quick else count + 1
    if has_more_chances and len(trials) < most:
        op = seen.trial(len(trials))
        if ended_too_soon:
            return Needed([features.with_more_room(op, seen.baseline)])
        return Needed([op], so_far=NO_EFFECT)
    if seen.any_misses(trials):
        return Verdict(NO_EFFECT)
    return _accepted("each reply reached its limit before it could show an effect")


def _not_by_choice(seen: _Seen, trials: list[Exchange]) -> Verdict | Needed:
    """A trial has shown the feature. Would the model have done the same without it?"""
    success = next(trial for trial in trials if seen.works(trial))
    until_success = trials[: max(seen.first_count, trials.index(success) + 1)]
    has_missed = seen.any_misses(until_success)
    is_only_success = not seen.any_works([trial for trial in until_success if trial is not success])
    if has_missed and is_only_success and not seen.any_works(seen.repeats_of(success)):
        if len(seen.repeats_of(success)) < _LUCKY_REPEATS:
            return _repeat(success)
        return Verdict(NO_EFFECT)

    controls = seen.tried.controls
    if seen.any_works(controls):
        return _never_missing(seen, trials, _DOUBTFUL_TRIES if seen.is_quick else _DOUBTFUL_TRIES // 2)
    control_count = 2 if seen.is_quick else 1
    if has_missed:
        control_count *= _CONTROLS_AFTER_A_MISS
    if len(controls) < control_count:
        return Needed(controls=seen.controls(len(controls), control_count))
    if seen.name == "strict":
        # The model sees a strict tool's schema, and may keep to it by choice even where its control did not.
        return _never_missing(seen, trials, seen.first_count)
    return Verdict(ENFORCED, [trial for trial in trials if is_served(trial)])


def _never_missing(seen: _Seen, trials: list[Exchange], count: int) -> Verdict | Needed:
    """Where a model often complies unaided, a feature is enforced only if none of `count` trials misses alone."""
    bound = []
    for trial in filter(is_served, trials):
        if seen.works(trial) is not False:
            bound.append(trial)
            continue
        repeats = seen.repeats_of(trial)
        if not repeats:
            return _repeat(trial)
        if not is_served(repeats[0]) or seen.works(repeats[0]) is False:
            return Verdict(NO_EFFECT)
        bound.append(repeats[0])
    if len(trials) < count:
        return Needed(seen.trials(len(trials), count), may_end_early=True)
    return Verdict(ENFORCED, bound)


def _when_defied(seen: _Seen) -> Verdict | Needed | None:
    """A server may only show the model what is wanted. None if the feature holds when the model is asked to break it.

    A breach must come again alone, or it may be a fault.
    """
    spec = FEATURES[seen.name]
    if spec.defiance is None:
        return None

    def is_breach(trial: Exchange) -> bool:
        return is_served(trial) and spec.is_defied(trial)

    by_prompt: dict[str, list[Exchange]] = {}
    for trial in seen.with_repeats():
        if features.is_defiant(trial.op):
            by_prompt.setdefault(apis.texts_of(trial.op)[-1], []).append(trial)
    count = _DEFIANT_TRIES if seen.is_quick else _SLOW_TRIES
    if len(by_prompt) < count:
        return Needed([spec.defiance(Attempt(seen.baseline, number)) for number in range(len(by_prompt), count)])
    for trials in by_prompt.values():
        if not all(map(is_breach, trials)):
            continue
        if len(trials) <= _DEFIANT_REPEATS:
            return Needed([trials[0].op], repeat_of=trials[0], so_far=_DEFIED)
        return Verdict(_DEFIED)
    return None


def _in_any_style(seen: _Seen) -> Verdict | Needed:
    """A constraint is tried in each vendor's fields in turn. A server may refuse or ignore some and heed another."""
    for style in constraints.STYLES:
        baseline = replace(seen.baseline, constraint_style=style)
        in_style = seen.only(partial(features.has_style, seen.name, style), baseline)
        if in_style.tried.refusals:
            continue
        found = _by_replies(in_style)
        if isinstance(found, Needed) or found.feature == ENFORCED:
            return found
    return Verdict(Feature("absent", "no known field for it has any effect"))


def _against_control(seen: _Seen, differs: Callable[[Exchange, Exchange], bool]) -> Verdict | Needed:
    """For a feature that shows only beside its control. Each goes alone, since a batch changes a greedy reply."""
    trials, controls = seen.sent(), seen.tried.controls
    if not trials:
        return Needed([seen.trial()])
    if not controls:
        return Needed(controls=seen.controls())
    if not (is_served(trials[0]) and is_served(controls[0]) and differs(trials[0], controls[0])):
        return Verdict(NO_EFFECT)
    if len(controls) == 1:
        return Needed(controls=seen.controls())
    if is_served(controls[1]) and not differs(controls[1], controls[0]):
        return Verdict(ENFORCED)
    return _accepted("its effect cannot be told, since replies differ without it too")


def ran_to_limit(exchange: Exchange) -> bool:
    return is_served(exchange) and exchange.reply.first.finish == "length"


def _ignore_eos(seen: _Seen) -> Verdict | Needed:
    """The control finds where the model ends by itself, after any reasoning. The trial must go well past that."""
    trials, controls = seen.sent(), seen.tried.controls
    if not controls and "runs-to-limit" not in seen.baseline.habits:
        return Needed(controls=seen.controls())
    if len(controls) == 1 and ran_to_limit(controls[0]) and not trials:
        roomier = features.with_more_room(seen.controls()[0], seen.baseline)
        return Needed(controls=[roomier], if_out_of_time=Needed([seen.trial()]))
    if not controls or not is_served(controls[-1]) or ran_to_limit(controls[-1]):
        if not trials:
            return Needed([seen.trial()])
        return _accepted("its effect cannot be told, since replies run to their limit without it too")

    if not trials:
        control = controls[-1]
        natural = control.row.tokens
        if control.row.estimated:  # Without usage, a token is taken to hold at least one character.
            natural = len(control.reply.first.reasoning + control.reply.first.content)
        limit = natural + _PAST_THE_END_TOKENS + int(_PAST_THE_END_SHARE * natural)
        return Needed([apis.with_limit(seen.trial(), limit)])
    return Verdict(ENFORCED, trials[:1]) if seen.works(trials[0]) else Verdict(NO_EFFECT)


def forced_word(trials: list[Exchange]) -> Exchange | None:
    """The first trial of `logit_bias` that is filled with one plain word, which later requests can force too."""
    for trial in filter(is_served, trials):
        if re.fullmatch(r" ?\w{3,}", features.forced_text(trial), re.ASCII):
            return trial
    return None


def _logit_bias(seen: _Seen) -> Verdict | Needed:
    trials = seen.sent()
    texts = {features.forced_text(trial) if is_served(trial) else "" for trial in trials}
    # A second token must give another text, since a server may repeat one word whatever it is asked.
    if forced_word(trials) and len(texts) > 1:
        return Verdict(ENFORCED)
    is_never_forced = len(trials) >= _UNFORCED_TRIES and not any(texts)
    if is_never_forced or len(trials) >= len(known.FORCED_TOKENS):
        return Verdict(NO_EFFECT)
    return Needed([seen.trial(len(trials))])


def _stop_token_ids(seen: _Seen) -> Verdict | Needed:
    """The field is first sent alone, so that neither a refused bias nor a failing stop is taken for its refusal."""
    if not seen.sent():
        return Needed([features.idle_stop_token_trial(seen.baseline)])
    if not seen.baseline.enforces("logit_bias"):
        return _accepted("no token could be forced, to try it on")
    return _by_replies(seen.only(lambda op: bool(apis.promises_of(op).logit_bias)))


def call_id_form(exchanges: Sequence[Exchange]) -> str:
    """The form of the ids of these replies' calls; empty if there is no call, or an id is opaque."""
    forms = [past_turns.id_form(call) for exchange in exchanges for call in exchange.reply.first.calls]
    return forms[0] if forms and all(forms) else ""


def _tools(seen: _Seen) -> Verdict | Needed:
    """The model may copy the form of the id in the trial's history, and the server's parser may then lose the call.

    So where no call comes, a control without a history shows the server's own form, and a second trial uses that.
    """
    trials, controls, baseline = seen.sent(), seen.tried.controls, seen.baseline
    if not trials:
        return Needed([seen.trial()])
    if seen.any_works(trials):
        return Verdict(ENFORCED, [trial for trial in trials if seen.works(trial)])
    knows_ids = baseline.call_id_form or baseline.enforces("tool_required")
    if not (knows_ids or controls):
        return Needed(controls=[features.first_call_trial(baseline)])
    form = call_id_form(controls)
    if form and len(trials) == 1:
        return Needed([features.trial(seen.name, 0, replace(baseline, call_id_form=form))[0]])
    return _accepted("the model made no call")


def _chains(seen: _Seen) -> Verdict | Needed:
    """A server may take `previous_response_id` and ignore it. The count of prompt tokens tells."""
    if not seen.baseline.enforces(apis.STATEFUL):
        return Verdict(Feature("absent", f"it needs the {apis.APIS[apis.STATEFUL].title} API"))
    openings = [trial for trial in seen.sent() if not features.is_continuation(trial.op)]
    continuations = [trial for trial in seen.sent() if features.is_continuation(trial.op)]
    for number in range(FEATURES[seen.name].tries):
        if number == len(openings):
            return Needed([seen.trial(number)])
        opening = openings[number]
        if not (is_served(opening) and opening.row.prompt_tokens):
            return _accepted("no token counts came, to tell whether a history was there")
        if number == len(continuations):
            return Needed([features.continuation(seen.trial(number), opening.reply.id)])
        continued = continuations[number]
        if is_served(continued) and continued.row.prompt_tokens > opening.row.prompt_tokens:
            return Verdict(ENFORCED)
    return Verdict(NO_EFFECT)


def _cache_salt(seen: _Seen) -> Verdict | Needed:
    """A new prompt goes twice under each of several new salts. The first send must miss the cache, the second hit.

    The control has a salt of the wrong type. A server that refuses it knows the field, and has promised what it means,
    so one visible hit is enough. The load then shows whether it keeps that promise.
    """
    trials, controls = seen.sent(), seen.tried.controls
    if not controls:
        return Needed(controls=seen.controls())
    refusal = controls[0].reply.error
    knows_field = refusal is not None and 400 <= refusal.code < 500 and "salt" in refusal.message + controls[0].raw
    hits = [salts.is_hit(trial, seen.baseline) for trial in trials]
    if any(hits[:1]):
        # A server that gets its prefills from another counts them all as cached.
        return _accepted("even a new prompt is counted as cached, so a hit cannot be told")
    if knows_field and any(hits):
        return Verdict(ENFORCED)
    if any(hits[::2]):
        return Verdict(NO_EFFECT)
    # A hybrid model's cache, or a second replica, may need more sends before a first hit.
    has_tried_enough = len(trials) >= _SENDS_FOR_A_HIT if knows_field else not all(hits[1::2])
    if has_tried_enough:
        return _accepted("no reply counts cached tokens, to tell a hit by")
    if len(trials) == 2 * _UNPROMISED_SALTS:
        return Verdict(ENFORCED)
    salts_used = 0 if knows_field else len(trials) // 2
    before_salt = [controls[0], *trials[1::2]][salts_used]
    return Needed([features.salt_trial(seen.baseline, salts.salt_after(controls[0]), salts.salt_after(before_salt))])


_OWN_RULES: dict[str, Callable[[_Seen], Verdict | Needed]] = {
    "ignore_eos": _ignore_eos,
    "logit_bias": _logit_bias,
    "stop_token_ids": _stop_token_ids,
    "tools": _tools,
    "chains": _chains,
    salts.FEATURE: _cache_salt,
}
