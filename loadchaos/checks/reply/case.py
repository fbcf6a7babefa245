"""What a check is given, what it returns, and how it is defined."""

import json
from collections.abc import Callable, Iterable
from typing import Literal

from msgspec import Struct

from loadchaos.apis.promises import Promises
from loadchaos.data.baseline import Baseline
from loadchaos.data.codes import Code
from loadchaos.data.coverage import Check
from loadchaos.data.exchange import EARLY_FINISHES, Choice, Exchange, Outcome, clip
from loadchaos.data.excuses import Excuse
from loadchaos.data.finding import Symptom

_CUTTING_FINISHES = {"length", "content_filter", "repetition", *EARLY_FINISHES}


class Case(Struct, gc=False):
    """One exchange, with all that is needed to judge it."""

    exchange: Exchange
    promises: Promises
    baseline: Baseline
    outcome: Outcome
    choices: list[Choice]
    """Empty when there is no reply to read: the request was refused, or was invalid on purpose."""
    texts: list[tuple[str, str, Choice]]
    """Each text of the choices that is not empty: where it stands, the text, and its choice."""
    twin: Exchange | None = None
    excused: tuple[Excuse, ...] = ()

    def excuse(self, rule: Excuse) -> None:
        """A check calls this when it has seen what it looks for, and lets it go. The run counts that by its rule."""
        self.excused += (rule,)

    @property
    def has_stops(self) -> bool:
        return bool(self.promises.stops or self.promises.stop_token_ids)

    def was_cut(self, choice: Choice) -> bool:
        """Whether the request's limit or stops, a refusal or a rule of the server may have ended the choice early."""
        return choice.finish in _CUTTING_FINISHES or self.has_stops or choice.refusal != ""

    @property
    def may_think(self) -> bool:
        """Whether reasoning may come before the answer, shown or not."""
        usage, baseline = self.exchange.reply.usage, self.baseline
        if usage and usage.reasoning_tokens:
            return True
        return self.promises.templated and (baseline.enforces("reasoning") or "thinks-unseen" in baseline.habits)

    def ended_in_reasoning(self, choice: Choice) -> bool:
        """A check that needs the answer could not have failed on such a choice."""
        if choice.reached_answer:
            return False
        return bool(choice.reasoning or choice.think_tags) or choice.is_bare_header or self.may_think

    def request_holds(self, text: str) -> bool:
        return json.dumps(text, ensure_ascii=False)[1:-1] in json.dumps(self.exchange.op.body, ensure_ascii=False)

    def may_have_copied(self, text: str) -> bool:
        """Whether this suspicious text stands anywhere in the request. If so, that counts as an excuse."""
        if not self.request_holds(text):
            return False
        self.excuse("in-the-prompt")
        return True


Result = list[Symptom] | None
"""A check's symptoms. An empty list is a pass, and None says that the check could not have failed on this exchange."""

Needs = Literal["nothing", "part", "whole"]
"""How much of a reply a check needs. `part` is what a client had read when it left, or when the reply broke off."""


class ReplyCheck(Struct, frozen=True):
    check: Check
    function: Callable[[Case], Result]
    needs: Needs
    owns_failures: bool
    """A failed request or a flaw on the wire that has this check's code is counted under this check."""


class Checks(list[ReplyCheck]):
    """The checks of one module, in the order of their definitions."""

    def define(
        self, name: str, code: Code, why_not: str, *, needs: Needs = "whole", owns_failures: bool = False
    ) -> Callable[[Callable[[Case], Result]], Callable[[Case], Result]]:
        def add(function: Callable[[Case], Result]) -> Callable[[Case], Result]:
            self.append(ReplyCheck(Check(name, code, why_not), function, needs, owns_failures))
            return function

        return add


def result(symptoms: Iterable[Symptom], *, tested: bool) -> Result:
    """For a check that may find a fault in a reply that is too short to count as a pass."""
    found = list(symptoms)
    if found or tested:
        return found
    return None


def around(text: str, mark: str, reach: int = 60) -> str:
    """A quotation of the text on both sides of the mark."""
    at = max(0, text.find(mark))
    return ("…" if at > reach else "") + clip(text[max(0, at - reach) :], 2 * reach + min(len(mark), reach))


MARK_CHARS = 2000
"""The most of a reply that a symptom marks."""
NO_REPLY = "No reply was completed. See how the requests failed, or lower `chaos.cancel`."
NO_TEXT = "No reply held any text. See how the requests failed, or raise `max_tokens`."
