"""A gateway's figures, and the upstream's side of an exchange, in plain words."""

import json

from loadchaos.apis.chat_upstream import said
from loadchaos.data.exchange import Exchange
from loadchaos.data.text import counted, milliseconds
from loadchaos.data.upstream import Attempt, Failure
from loadchaos.gateway.cases import FAILURE_WORDS
from loadchaos.report.summary import Gateway

_LISTED_ATTEMPTS = 12


def facts(gateway: Gateway) -> list[tuple[str, str]]:
    if not gateway.forwarded:
        return []
    retries = f"a failing request was sent up to {gateway.most_tries} times" if gateway.most_tries > 1 else "none"
    if gateway.honours_retry_after is not None:
        retries += f"; Retry-After was {'honoured' if gateway.honours_retry_after else 'not honoured'}"
    return [("Upstream", f"{counted(gateway.forwarded, 'request')} reached it"), ("Retries", retries)]


def added_table(gateway: Gateway) -> list[list[str]]:
    heading = ["Added by the gateway", "first token p50", "p99", "token gap p50", "longest gap p99"]
    rows = [
        [
            f"at {counted(level.concurrency, 'stream')}",
            *map(milliseconds, (level.ttft_ms.p50, level.ttft_ms.p99, level.itl_ms.p50, level.longest_gap_ms.p99)),
        ]
        for level in gateway.added_latency
    ]
    return [heading, *rows] if rows else []


def upstream_side(exchange: Exchange) -> list[tuple[str, str]]:
    """What the upstream got and what it did, each under a heading. Nothing if it had no script."""
    answer, attempts = exchange.op.upstream, exchange.attempts
    if answer is None:
        return []
    if not attempts:
        return [("The upstream got", "No request with this marker.")]
    parts = [f"{len(answer.deltas)} deltas, and the finish reason {answer.finish}"]
    for choice in said(answer, 1 + max((each.choice for each in answer.deltas), default=0)).choices.values():
        texts = {"reasoning": choice.reasoning, "content": choice.content, "refusal": choice.refusal}
        parts += [f"{name}: {json.dumps(text, ensure_ascii=False)}" for name, text in texts.items() if text]
        parts += [f"call: {call.name} {call.arguments}" for call in choice.calls]
    tries = [_story(each, answer.failure, exchange.row.sent) for each in attempts[:_LISTED_ATTEMPTS]]
    tries += [f"and {len(attempts) - len(tries)} more"] * (len(attempts) > len(tries))
    return [
        ("The upstream got", json.dumps(attempts[0].body, indent=2, ensure_ascii=False)),
        ("Its scripted reply", "\n".join(parts)),
        (f"What it did, in {counted(len(attempts), 'try', 'tries')}", "\n".join(tries)),
    ]


def _story(attempt: Attempt, failure: Failure | None, sent: float) -> str:
    ending = {"open": "still open", "left": "closed by the gateway", "ended": "finished"}[attempt.ending]
    if failure and attempt.fails and attempt.ending == "ended":
        ending = f"HTTP {failure.status}" if failure.how == "status" else FAILURE_WORDS[failure.how]
    when = f"{milliseconds((attempt.at - sent) * 1000)} to {milliseconds((attempt.end - sent) * 1000)}"
    return f"{when}, replica {attempt.replica + 1}: {counted(attempt.deltas, 'delta')}, then {ending}"
