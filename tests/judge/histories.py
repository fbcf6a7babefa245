"""Short literal histories for the judge. Nothing here starts a process or sleeps."""

import itertools

from msgspec import convert
from msgspec.structs import replace

from loadchaos.apis.cost import cost_of
from loadchaos.campaigns.judging import judge_for
from loadchaos.checks.reply.verdict import judge as judge_reply
from loadchaos.data import events
from loadchaos.data.action import Action, Terms
from loadchaos.data.baseline import Baseline, Feature
from loadchaos.data.exchange import Choice, Exchange, Refusal, Reply, Row
from loadchaos.data.op import Op
from loadchaos.data.profile import Profile
from loadchaos.data.record import Gauges
from loadchaos.traffic.known import COUNTING_TASK

STREAM = {"messages": [{"role": "user", "content": COUNTING_TASK}], "max_tokens": 16, "stream": True}
BASELINE = Baseline(
    model="m",
    context=4096,
    features={name: Feature("enforced") for name in ("health", "gauges", "ignore_eos")},
    habits={"live-gauge", "live-counter", "kv-empties"},
)
_numbers = itertools.count()


def exchange(sent, end, text="1, 2, 3", *, status=200, ending="whole", probe=False, body=STREAM, op=None, **row):
    """A request and its reply. With a status other than 200, the text is the error's message."""
    op = op or Op(body, name="a", workload="chat")
    reply = Reply(choices={0: Choice(text, finish="stop" if ending == "whole" else None)} if text else {})
    if status not in (0, 200):
        reply = Reply(error=Refusal(text, status))
    chunks = len(text.split()) if status == 200 else 0
    fields = {"end": end, "status": status, "chunks": chunks, "tokens": chunks, "probe": probe}
    fields |= {"first": sent + 0.01 if chunks else None, "left": "stream" if ending == "left" else ""}
    made = Exchange(op, Row(f"1.{next(_numbers)}.a", 1, op.workload, sent, sent, **fields | row), reply, ending)
    judgement = judge_reply(made, BASELINE)
    made.row.outcome, made.row.judged, made.row.flagged = judgement.outcome, judgement.judged, bool(judgement.symptoms)
    return made


def probe(sent, end, text="1, 2, 3", **options):
    return exchange(sent, end, text, probe=True, **options)


def sent(made, size=100):
    row = replace(made.row, end=None, first=None, outcome="open")
    return events.Sent(row.sent, made.op, row, size, cost=cost_of(made.op, size))


def ended(made):
    judgement = judge_reply(made, BASELINE)
    response = events.Response.of(made, raw=True)
    event = events.Ended(made.row.end, made.row, response, tuple(judgement.symptoms), judgement.checked)
    event.excused, event.bugs = judgement.excused, judgement.bugs
    return event


def request(*arguments, **options):
    made = exchange(*arguments, **options)
    return [sent(made), ended(made)]


def refused(at):
    return request(at, at + 0.01, "", status=0, ending="refused")


def cut(sent_at, at):
    return request(sent_at, at, ending="cut")


def requests(count, *arguments, start=1, **options):
    """One after another, a hundredth of a second each."""
    moments = (start + number / 100 for number in range(count))
    return [event for at in moments for event in request(at, at + 0.009, *arguments, **options)]


def alive(at):
    return events.Pinged(at, probe(at - 0.05, at), 1, at - 0.05)


def scraped(at, **gauges):
    return events.Scraped(at, at, Gauges(**gauges))


def began(at, *allows, key="1.a.0", recover_within=1.0, changes=(), undo_owed=""):
    op = Op({}, name="act", action=Action(post="/x"))
    return events.ActionBegan(at, key, op, Terms(allows, changes, recover_within), "POST /x", undo_owed)


def closed(at, key="1.a.0"):
    return events.ActionEnded(at, key)


def judge_of(*history, baseline=BASELINE, kind="load", **profile):
    """The judge after a baseline, the start of a round, and these events or lists of events."""
    judge = judge_for(convert({"workloads": [{"name": "chat"}]} | profile, Profile))
    start = [events.Learned(0, baseline), events.Serving(0), events.BaselineEnded(0), events.RoundBegan(0, 1, kind)]
    return feed(judge, start, *history)


def feed(judge, *history):
    for part in history:
        for event in part if isinstance(part, list) else [part]:
            judge.take(event)
    return judge


def found(judge):
    """The findings once the run is over."""
    if not judge.view.finished:
        feed(judge, events.Finished(judge.view.now))
    return [(each.severity, each.code, each.cause) for each in judge.findings()]


def asked(judge, now):
    return list(judge.questions(lambda: now))


def coverage(judge, words):
    (entry,) = (each for each in judge.coverage() if words in each.check)
    return entry
