"""`expect.same`: a step of a script must be computed as its twin was, which is the same request sent earlier."""

from dataclasses import replace

from loadchaos.checks.reply.case import Case, Checks, Result
from loadchaos.data.finding import Symptom
from loadchaos.judge.causes import SAME_AS_TWIN
from loadchaos.judge.deviation import output_of
from loadchaos.judge.pair import Pair
from loadchaos.judge.relations import HOLDS, RELATIONS, facts_recalled
from loadchaos.traffic.witnesses import PENALTY

checks = Checks()


@checks.define(SAME_AS_TWIN, "corruption", "No script's step with `expect.same` could be compared with its twin.")
def _same_as_twin(case: Case) -> Result:
    op, twin = case.exchange.op, case.twin
    if not op.expect.same or twin is None or twin.row.outcome != "completed":
        return None
    if twin.row.replica != case.exchange.row.replica:
        return None  # Replicas may differ in their hardware or their version.
    relation = RELATIONS[op.expect.same]
    if relation.needs_greedy and case.baseline.why_not_greedy:
        return None
    reference, reply, choice = output_of(twin), output_of(case.exchange), case.exchange.reply.first
    # A stop string cuts the reasoning too, and only the request tells that it had one.
    if case.was_cut(choice) and case.ended_in_reasoning(choice):
        reply = replace(reply, is_answer_cut=True)
    pair = Pair(reference, reply, op.expect.within, PENALTY, facts_recalled(reference, op.body))
    seen = relation.compare(replace(pair, blanks_count=op.expect.same == "detokenizer"))
    if seen is None:
        return None
    if seen == HOLDS:
        return []
    # A relation's own title speaks of many replies under load, and here there are only two.
    title = "One request is computed in two ways"
    return [Symptom("corruption", relation.cause, title, relation.promise, seen, where="content")]
