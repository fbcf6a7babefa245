"""`expect.same`: a step of a script must be computed as its twin was, or must bear out the reply that it scores."""

from dataclasses import replace

from loadchaos.checks.reply.case import Case, Checks, Result
from loadchaos.data.exchange import Exchange
from loadchaos.data.finding import Symptom
from loadchaos.judge.causes import SAME_AS_TWIN
from loadchaos.judge.deviation import output_of, terms_of, tokens_of
from loadchaos.judge.pair import Pair
from loadchaos.judge.relations import HOLDS, RELATIONS, facts_recalled
from loadchaos.judge.twins import against_scores, against_twin, lined_up

checks = Checks()


@checks.define(SAME_AS_TWIN, "corruption", "No script's step with `expect.same` could be compared with its twin.")
def _same_as_twin(case: Case) -> Result:
    op, twin = case.exchange.op, case.twin
    if not op.expect.same or twin is None or twin.row.outcome != "completed":
        return None
    if twin.row.replica != case.exchange.row.replica:
        return None  # Replicas may differ in their hardware or their version.
    relation = RELATIONS[op.expect.same]
    if op.scores_from:
        seen = _by_scores(case, twin)
    elif relation.needs_greedy and case.baseline.why_not_greedy:
        return None
    else:
        seen = _by_replies(case, twin)
    if seen is None:
        return None
    if seen == HOLDS:
        return []
    # A relation's own title speaks of many replies under load, and here there are only two.
    title = "One request is computed in two ways"
    return [Symptom("corruption", relation.cause, title, relation.promise, seen, where="content")]


def _by_replies(case: Case, twin: Exchange) -> str | None:
    op, choice = case.exchange.op, case.exchange.reply.first
    reference, reply, terms = output_of(twin), output_of(case.exchange), terms_of(op, case.baseline)
    # A stop string cuts the reasoning too, and only the request tells that it had one.
    if case.was_cut(choice) and case.ended_in_reasoning(choice):
        reply = replace(reply, is_answer_cut=True)
    pair = Pair(reference, reply, op.expect.within, terms.penalty, facts_recalled(reference, op.body))
    return against_twin(op.expect.same, pair, terms)


def _by_scores(case: Case, twin: Exchange) -> str | None:
    op, scored = case.exchange.op, tokens_of(case.exchange.reply.prompt_scores)
    if op.scores:
        own, scored = lined_up(output_of(twin), scored, by_ids=op.api != "chat")
    else:
        own = tokens_of(twin.reply.prompt_scores)
    return against_scores(op.expect.same, own, scored, op.expect.within, terms_of(twin.op, case.baseline))
