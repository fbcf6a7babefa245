"""How far a reply is from a reference reply to the same request: exchanges in the form that relations take."""

from loadchaos.apis import promises_of
from loadchaos.apis.logprobs import ALL_LOGPROBS, MAX_LOGPROBS
from loadchaos.apis.sampling import sampling_of
from loadchaos.data.baseline import Baseline
from loadchaos.data.exchange import Choice, Exchange, Logprob
from loadchaos.data.op import Op
from loadchaos.judge import relations
from loadchaos.judge.pair import Output, Pair, Token, token_of, trimmed
from loadchaos.judge.twins import Terms
from loadchaos.traffic.witnesses import PENALTY


def kept_logprobs(op: Op) -> int:
    """The most tokens of this op's reply whose logprobs are kept."""
    return ALL_LOGPROBS if op.all_logprobs or op.verify else MAX_LOGPROBS


def terms_of(op: Op, baseline: Baseline) -> Terms:
    sampling, promises = sampling_of(op), promises_of(op)
    presence, frequency = sampling.presence_penalty, sampling.frequency_penalty
    thinks_unseen = not baseline.habits.isdisjoint({"thinks-unseen", "limits-answer-only"})
    # A server may report its logprobs after `top_k` and `top_p`, which then rule tokens out as a grammar does.
    is_masked = sampling.is_masked or (sampling.is_truncated and not sampling.is_greedy)
    return Terms(
        is_greedy=sampling.is_greedy,
        is_masked=is_masked and not op.scores_from,
        presence_penalty=presence,
        frequency_penalty=frequency,
        ignores_eos=promises.ignore_eos,
        hides_tokens=thinks_unseen or promises.switches_reasoning or promises.ignore_eos or bool(promises.tools),
        penalty=(frequency or PENALTY) if presence in (0, frequency) else 0,
    )


def tokens_of(entries: list[Logprob]) -> list[Token]:
    return [token_of(entry.token, entry.logprob, [(top.token, top.logprob) for top in entry.top]) for entry in entries]


def output_of(exchange: Exchange) -> Output:
    choice, row, usage = exchange.reply.first, exchange.row, exchange.reply.usage
    logprobs = tokens_of(choice.logprobs)
    return Output(
        reasoning=choice.reasoning,
        content=choice.content,
        refusal=choice.refusal,
        calls=[(call.name, call.arguments) for call in choice.calls],
        finish=choice.finish or "",
        prompt_tokens=row.prompt_tokens,
        tokens=row.tokens,
        is_estimated=row.estimated,
        reasoning_tokens=(usage.reasoning_tokens or 0) if usage else 0,
        logprobs=logprobs,
        is_capped=len(logprobs) >= kept_logprobs(exchange.op),
        is_answer_cut=choice.finish == "length" and not choice.reached_answer,
        token_ids=choice.token_ids,
        cached_tokens=row.cached_tokens or 0,
    )


def deviation(reference: Exchange, exchange: Exchange) -> Pair:
    return Pair(output_of(reference), output_of(exchange))


def text_of(choice: Choice) -> tuple[str, str]:
    """The reasoning and the content, as they are compared."""
    return trimmed(choice.reasoning), trimmed(choice.content)


def first_not_greedy(exchange: Exchange) -> Token | None:
    return relations.first_not_greedy(output_of(exchange))
