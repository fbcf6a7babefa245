"""Replies and scores whose logprobs are given outright, and the histories that the trials would make of them."""

import itertools

from judge.histories import BASELINE, STREAM, asked, feed, judge_of, sent
from msgspec.structs import replace

from loadchaos.apis import scoring
from loadchaos.checks.computation.comparison import compare
from loadchaos.checks.computation.corruption import Corruption
from loadchaos.data import events
from loadchaos.data.events import Witness
from loadchaos.data.exchange import Choice, Exchange, Logprob, Reply, Row, Usage
from loadchaos.data.op import Op
from loadchaos.data.questions import WhichIsRight
from loadchaos.data.verification import Means

SCORES = Means(logprobs=True, cold_field="cache_salt", scoring="prompt_logprobs", id_fields=scoring.ID_FIELDS[0])
REPLICAS = replace(BASELINE, habits=set())
"""No gauge shows that one engine serves every request."""
GREEDY = STREAM | {"max_tokens": 999, "temperature": 0, "repetition_penalty": 1}
WORDS = ("The", " code", " is", " 4821", " for", " the", " old", " harbor")
RIVAL, PROMPT_IDS, PROMPTS = " other", list(range(100)), 12
_numbers, _ids = itertools.count(), {}


def entry(word, logprob=-0.1, rival=-30.0):
    """The rival is listed beside the word, and may have been the likelier one."""
    return Logprob(word, logprob, (Logprob(word, logprob), Logprob(RIVAL, rival)))


def entries(shift=0.0, words=WORDS, at=(3,)):
    """The logprobs at those positions are `shift` too low."""
    return [entry(word, -0.1 - shift * (position in at)) for position, word in enumerate(words)]


def reply_of(listed, *, body=GREEDY, text=None, logprobs=True, ids=True, finish="stop", sent_at=1.0, **row):
    words = [each.token for each in listed]
    choice = Choice("".join(words) if text is None else text, finish=finish, logprobs=list(listed) if logprobs else [])
    choice.token_ids = [_ids.setdefault(word, 1000 + len(_ids)) for word in words] if ids else []
    fields = {"first": sent_at + 0.005, "end": sent_at + 0.01, "outcome": "completed", "status": 200, "judged": True}
    fields |= {"chunks": len(words), "tokens": len(words), "prompt_tokens": 100, "cached_tokens": 0} | row
    made = Row(f"1.{next(_numbers)}.v", 1, "chat", sent_at, sent_at, **fields)
    usage = Usage(made.prompt_tokens, made.tokens, made.prompt_tokens + made.tokens, cached_tokens=made.cached_tokens)
    reply = Reply(choices={0: choice}, usage=usage, done=True, prompt_ids=PROMPT_IDS if ids else [])
    return Exchange(Op(body, name="v", workload="chat", verify=True), made, reply)


def reply(shift=0.0, words=WORDS, at=(3,), **how):
    return reply_of(entries(shift, words, at), **how)


def plain(text="The code is 4821 for the old harbor", **how):
    """From a server that gives neither logprobs nor ids."""
    return reply(words=[f" {word}" for word in text.split()], text=text, logprobs=False, ids=False, **how)


def scores_of(made, listed):
    """The reply to the request that gives `made` back as a prompt."""
    ids = made.reply.first.token_ids
    row = replace(made.row, key=f"1.{next(_numbers)}.s", probe=True, tokens=1)
    scored = Reply(choices={0: Choice(".", finish="length")}, prompt_ids=PROMPT_IDS + ids, prompt_scores=listed)
    return Exchange(scoring.of_ids(made, ids, SCORES, "salt"), row, scored)


def scores(shift=0.0, words=WORDS, at=(3,)):
    return scores_of(reply(words=words), entries(shift, words, at))


def finish(judge, made):
    return feed(judge, sent(made), events.Ended(made.row.end, made.row))


def verify(judge, made, again=None, **flags):
    """The reply ends, and is computed again."""
    return recompute(finish(judge, made), made, again or scores(), **flags)


def recompute(judge, made, again, comparison=None, **flags):
    check = judge.find_check(Corruption)
    comparison = comparison or compare(made, again, check.means, check.least_shift)
    event = events.Recomputed(made.row.end, made.row.key, "score" if again.op.scores_from else "resend", comparison)
    if check.is_notable(comparison):
        event.exchange, event.again = made, again
    return feed(judge, replace(event, **flags))


def scoring_server(noise=0.1, means=SCORES, **options):
    """The judge once the idle server has shown that its decoding and its prefill are so far apart."""
    judge = judge_of(events.MeansLearned(0, means), **options)
    for _ in range(6):
        verify(judge, reply(noise, probe=True), is_idle=True)
    return judge


def verified(judge, replies, again=scores):
    for made in replies:
        verify(judge, made, again())
    return judge


def healthy(count, noise=0.1, **how):
    return [reply(noise, **how) for _ in range(count)]


def settled(judge, *alone, warm=None):
    """The load ends. Each repeat on the idle server is made by the next of `alone`, or else is right."""
    makers = itertools.cycle(alone)
    for question in feed(judge, events.LoadEnded(2)).questions(lambda: 2):
        if isinstance(question, WhichIsRight):
            right = scores if question.again.op.scores_from else reply
            repeats = [next(makers, right)() for _ in range(question.repeats)]
            feed(judge, events.RepeatedAlone(3, question.subject, repeats, warm))
    return judge


def open_questions(judge):
    return [each for each in asked(feed(judge, events.LoadEnded(2)), 2) if isinstance(each, WhichIsRight)]


def witness(number, kind="facts", reasoning=""):
    return Witness(number, kind, Op(GREEDY), ("4821",) if kind == "facts" else (), reasoning=reasoning)


def witnessed(number, made, company="load", manner="cold", **traits):
    made.row.probe, response = True, events.Response.of(made, raw=False)
    seen = events.Witnessed(made.row.end, witness(number, **traits), manner, company, made.row.key, response)
    return [sent(made), events.Ended(made.row.end, made.row), seen]


def prepared(right=reply, gentle=lambda: reply(0.1), baseline=BASELINE, **traits):
    """The judge after the references of its witnesses, and after the gentle load."""
    references = [events.Referenced(0, witness(number, **traits), right()) for number in range(PROMPTS)]
    batches = [witnessed(number % PROMPTS, gentle(), "gentle", **traits) for number in range(24)]
    return judge_of(references, *batches, baseline=baseline)


def under_load(judge, replies, **how):
    for number, made in enumerate(replies):
        feed(judge, witnessed(number % PROMPTS, made, **how))
    return judge


def race(shift, noise=lambda: 0.1, count=200, every=20):
    """One reply in so many is wrong, and not always that of the same prompt."""
    return [reply(shift if number % every == 7 + number // every % 5 else noise()) for number in range(count)]


def ends(judge):
    """How many suspects were proven, cleared and left open."""
    figures = judge.measurements().verified
    return figures.proven, figures.cleared, figures.open


def doubts(judge):
    return list(judge.find_check(Corruption).doubts(judge.blame.standing()))


def limit_of(judge):
    return judge.find_check(Corruption).floor.limit
