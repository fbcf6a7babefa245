"""A witness may deviate through a fault that a check of single replies has a name for, such as leaked markup."""

from collections.abc import Iterable

from msgspec.structs import replace

from loadchaos.data.exchange import Exchange
from loadchaos.data.finding import Symptom
from loadchaos.judge.deviation import common_length, text_of
from loadchaos.judge.view import View


def first_new(usual: list[Symptom], symptoms: list[Symptom]) -> Symptom | None:
    """The first symptom of a kind that the control lacks. An oddity of the wire format cannot explain a text."""
    codes = {symptom.code for symptom in usual}
    for symptom in symptoms:
        if symptom.code not in codes and (symptom.code, symptom.confidence) != ("protocol", "hint"):
            return symptom
    return None


def new_symptom(view: View, reference: Exchange | None, exchange: Exchange) -> Symptom | None:
    """A symptom that a witness has and its reference lacks."""
    if reference is None:
        return first_new([], view.symptoms_of(exchange))
    # A long run stores requests without their prompts, but a reference always keeps its own.
    return first_new(view.symptoms_of(reference), view.symptoms_of(replace(exchange, op=reference.op)))


def same_mark(named: Iterable[Symptom], reference: Exchange | None, exchange: Exchange) -> Symptom | None:
    """The symptom whose offending text stands where the reply parts from its reference.

    The checks cannot name it themselves if the limit cuts that text, or if `ignore_eos` would excuse it.
    """
    if reference is None:
        return None
    old, new = ("".join(text_of(side.reply.first)) for side in (reference, exchange))
    rest = new[common_length(old, new) :].strip()
    for symptom in named:
        if symptom.mark and rest and (rest.startswith(symptom.mark) or symptom.mark.startswith(rest)):
            return symptom
    return None
