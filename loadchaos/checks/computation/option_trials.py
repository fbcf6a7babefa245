"""What does the server take in a witness, how does the model think about one, and what keeps one from the cache?"""

from msgspec.structs import replace

from loadchaos import apis
from loadchaos.checks.cache.cache_trials import PrefixSender, measure_cache, shares_prefixes
from loadchaos.checks.cache.hits import SOME_SHARE, hit, hit_source
from loadchaos.checks.computation.conditions import source_of_hits
from loadchaos.checks.computation.reference_trials import WitnessSender
from loadchaos.data.events import PrefixTrial, Witness, WitnessResent
from loadchaos.data.exchange import Exchange
from loadchaos.data.op import Op
from loadchaos.data.units import Json
from loadchaos.judge.deviation import output_of
from loadchaos.judge.history import History
from loadchaos.target.target import Target
from loadchaos.traffic.sizes import room_of
from loadchaos.traffic.witnesses import THINKING_SWITCHES, Options, Thinking

THOUGHTS = 6
"""Preparing the witnesses that reason to the end takes about as long as so many of them, one after another."""
_SHARE_WITH_SWITCH, _SHARE_WITHOUT = 0.25, 0.5
"""The share of the run's time that this may add. It is larger where only those witnesses reach an answer."""
_LONGEST_THOUGHT_S, _MOST_THOUGHT_TOKENS = 60.0, 8192
_OVERRUN = 2
"""One reply is a rough measure, so it may take this many times what is affordable."""
_ROOM_FACTOR = 3
"""Reasoning varies in length from prompt to prompt, so a witness gets this many times what the first one took."""
_TRIAL_TOKENS = 8
"""Enough to get past the header of a channel, and so to see whether reasoning follows."""
_DIRECT_TOKENS = 64
"""Enough for a model that does not think to give the two facts and stop."""


async def learn_options(
    references: WitnessSender, target: Target, history: History, run_s: float, within_s: float
) -> str:
    """Sets `references.options`. Returns why no witness can be sent, or an empty text."""
    witness, first = await _first_served(references, target)
    if not _is_served(first):
        return "the server refuses or fails the test requests"
    op = references.op_of(witness, "retry")
    samples = [first]
    if _has_thought(first) or target.baseline.enforces("reasoning"):
        switch, direct = await _find_switch(target, op)
        thinking, first = await _measure_thinking(target, op, first, switch, run_s)
        if not (thinking.switch or thinking.room or thinking.is_shown):
            return "the model's reasoning is hidden, and there is no time to wait for answers; give a longer --duration"
        references.options = replace(references.options, thinking=thinking)
        samples = [first, *direct]
    has_logprobs = any(sample.reply.first.logprobs for sample in samples)
    references.options = replace(references.options, logprobs=has_logprobs)
    if first.reply.first.logprobs and not output_of(first).usable_logprobs:
        whole = await target.ask(apis.with_streaming(first.op, False), as_is=True)
        references.options = replace(references.options, streams_logprobs=not output_of(whole).usable_logprobs)
    await _learn_cache(references, target, history, within_s)
    return ""


def _is_served(exchange: Exchange) -> bool:
    return exchange.row.outcome == "completed" and not exchange.reply.error


def _has_thought(exchange: Exchange) -> bool:
    choice, usage = exchange.reply.first, exchange.reply.usage
    is_unseen = choice.finish == "length" and not (choice.content or choice.refusal)
    return bool(choice.reasoning.strip()) or is_unseen or bool(usage and usage.reasoning_tokens)


def _new_streamed_witness(references: WitnessSender, target: Target, *, must_hit: bool = False) -> Witness:
    witness = references.new_family(must_hit=must_hit).member(0, references.options, plain=True)
    streamed = apis.with_streaming(witness.op, True, wants_usage=not target.baseline.refuses("usage"))
    return replace(witness, op=streamed)


def _limited(target: Target, op: Op, tokens: int) -> Op:
    return apis.with_limit(op, min(tokens, target.profile.hunt.max_tokens or tokens))


async def _first_served(references: WitnessSender, target: Target) -> tuple[Witness, Exchange]:
    """Tries a witness with fewer and fewer optional fields. The options are left as those of the last try."""
    refuses_logprobs = target.baseline.refuses("logprobs") or "logprobs" in target.profile.hunt.exclude
    with_logprobs = [False] if refuses_logprobs else [True, False]
    for logprobs in with_logprobs:
        for cold_field in ("cache_salt", ""):
            references.options = Options(logprobs, cold_field)
            witness = _new_streamed_witness(references, target)
            exchange = await target.ask(_limited(target, references.op_of(witness, "retry"), _TRIAL_TOKENS))
            if _is_served(exchange):
                return witness, exchange
    return witness, exchange


async def _find_switch(target: Target, op: Op) -> tuple[Json, list[Exchange]]:
    """The fields with which the model answers at once, and that reply. Most servers accept some that do nothing."""
    for switch in THINKING_SWITCHES:
        exchange = await target.ask(_limited(target, apis.with_extra(op, switch), _DIRECT_TOKENS))
        # A reply that runs on to the limit may be reasoning that nothing marks as such.
        is_direct = exchange.reply.first.reached_answer and exchange.reply.first.finish == "stop"
        if _is_served(exchange) and is_direct and not _has_thought(exchange) and not _has_hidden_tokens(exchange):
            return switch, [exchange]
    return {}, []


def _has_hidden_tokens(exchange: Exchange) -> bool:
    """Whether more tokens were counted than the text can hold. One that ends the reply need not show."""
    return exchange.row.tokens > len(exchange.reply.first.content.encode()) + 2


async def _measure_thinking(
    target: Target, op: Op, short_try: Exchange, switch: Json, run_s: float
) -> tuple[Thinking, Exchange]:
    """Lets the model think about one witness for as long as the run could afford for each. Returns that reply too."""
    baseline = target.baseline
    share = _SHARE_WITH_SWITCH if switch else _SHARE_WITHOUT
    affordable_s = min(_LONGEST_THOUGHT_S, share * run_s / THOUGHTS)
    most = min(_MOST_THOUGHT_TOKENS, room_of(baseline) // 2)
    limit = max(_DIRECT_TOKENS, min(int(affordable_s / baseline.gap_s), most))
    exchange = await target.ask(replace(_limited(target, op, limit), all_logprobs=True))
    choice, usage = exchange.reply.first, exchange.reply.usage
    tokens = max(exchange.row.tokens, exchange.row.chunks, (usage and usage.reasoning_tokens) or 0)
    seconds = (exchange.row.end or 0) - exchange.row.sent
    # The limit does not bound the time everywhere, and hidden reasoning makes the baseline's tokens look quick.
    is_reached = _is_served(exchange) and choice.reached_answer and seconds <= _OVERRUN * affordable_s
    thinking = Thinking(
        switch=switch,
        tokens=tokens,
        seconds=seconds,
        room=min(most, max(_ROOM_FACTOR * tokens, baseline.reasoning_tokens)) if is_reached else 0,
        is_shown=bool(choice.reasoning or short_try.reply.first.reasoning or short_try.reply.first.logprobs),
        has_logprobs=bool(short_try.reply.first.logprobs),
        is_unlimited=_has_thought(short_try) and short_try.reply.first.reached_answer,
    )
    return thinking, exchange if _is_served(exchange) else short_try


async def _learn_cache(references: WitnessSender, target: Target, history: History, within_s: float) -> None:
    """Whether a witness that is sent again hits the prefix cache, what tells so, and which field prevents it."""
    sender = PrefixSender(target, history, within_s)
    await sender.time_a_short_request()
    witness, trial = await _resend(references, target, sender)
    last = trial.sends[-1]
    counts_hits = last.row.cached_tokens is not None or last.counted is not None
    if counts_hits and not hit_source(trial, SOME_SHARE) and not shares_prefixes(target.profile):
        # The cache may hit only in steps that are longer than this prompt, and the baseline has not measured them.
        await measure_cache(target, history, within_s / 2)
        if target.baseline.cache:
            witness, trial = await _resend(references, target, sender)
    trials = [trial]
    if hit_source(trial, SOME_SHARE) == "times":
        trials.append((await _resend(references, target, sender))[1])
    history.append(WitnessResent(history.now(), trials))
    counts = {send.row.prompt_tokens for send in trial.sends}
    references.options = replace(references.options, counts_cached=len(counts) == 1)
    source = source_of_hits(trials)
    if source is None:
        return
    # A server may take a field and ignore it, so each is kept only if it makes the cached witness miss.
    fields = ["cache_prompt"]
    if references.options.cold_field == "cache_salt":
        fields.insert(0, "cache_salt")
    for field in fields:
        references.options = replace(references.options, cold_field=field)
        again = await sender.send(references.op_of(witness, "cold"))
        is_hit = hit(replace(trial, sends=[trial.sends[0], again]), source, SOME_SHARE)
        if again.row.outcome == "completed" and not is_hit:
            return
    references.options = replace(references.options, cold_field="")


async def _resend(references: WitnessSender, target: Target, sender: PrefixSender) -> tuple[Witness, PrefixTrial]:
    """A new witness, sent until it hits, and at most as often as a prefix had to be sent in the baseline."""
    witness, cache = _new_streamed_witness(references, target, must_hit=True), target.baseline.cache
    witness = replace(witness, op=apis.with_limit(witness.op, 1))
    op, sends = references.op_of(witness, "retry"), 1 + max(1, cache.misses_first if cache else 0)
    trial = PrefixTrial([], sender.short_s, apis.prompt_tokens(op))
    await sender.repeat(trial, lambda: sender.send(op), lambda _: bool(hit_source(trial, SOME_SHARE)), sends, sends)
    return witness, trial
