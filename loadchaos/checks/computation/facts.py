"""A witness lists facts and asks for them back, so a wrong answer shows even on a server without logprobs."""

from loadchaos.data.events import Witness
from loadchaos.data.exchange import Exchange
from loadchaos.judge.pair import Output, Pair
from loadchaos.judge.relations import same_facts


def answer_of(witness: Witness, exchange: Exchange) -> str:
    """Empty if the reply ended inside its reasoning."""
    choice = exchange.reply.first
    # Where the prompt opens the think block, a cut text with no tag is taken for reasoning. This request had none.
    if witness.reasoning == "off" and choice.think_tags == ("", ""):
        return choice.content_as_sent
    # A parser may return the header of a channel as content, if the limit cuts it.
    if witness.reasoning == "cut" and choice.finish == "length":
        return ""
    return choice.content if choice.reached_answer else ""


def lost_fact(witness: Witness, exchange: Exchange) -> str | None:
    """What was seen if a fact is wrong, and else an empty text.

    None if the reply had no chance: the model declined, or its reasoning left too little room.
    """
    choice, answer = exchange.reply.first, answer_of(witness, exchange)
    has_thought = witness.reasoning == "whole" or (bool(choice.reasoning) and not answer)
    reply = Output(content=answer, refusal=choice.refusal, is_answer_cut=has_thought and choice.finish == "length")
    return same_facts.compare(Pair(Output(), reply, facts=witness.facts))
