"""A probe of an optional feature that always fails is a refusal, whatever its status and its words.

That is known only when the feature's trials are over. Until then each failure is filed like any other, so that it
counts as a casualty if the server dies, and so that the log's account of it is matched. Blame then makes it a warning.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from loadchaos import apis
from loadchaos.data.baseline import Baseline
from loadchaos.data.events import FeatureTried
from loadchaos.data.exchange import Exchange, clip
from loadchaos.data.finding import Symptom
from loadchaos.data.op import Op
from loadchaos.data.wording import headline
from loadchaos.judge.check import RefusedProbe
from loadchaos.judge.view import View
from loadchaos.traffic.features import FEATURES, features_of
from loadchaos.traffic.per_api import baseline_on, unqualified

_MOST_KEPT = 200
"""A feature has a few dozen trials at most, and its failures are the latest when they end."""


class FailedProbes:
    def __init__(self, view: View) -> None:
        self._view = view
        self._failures: list[Exchange] = []

    def note(self, exchange: Exchange) -> None:
        if exchange.reply.error and exchange.row.outcome == "failed":
            self._failures = [*self._failures[-_MOST_KEPT:], exchange]

    def settle(self, tried: FeatureTried) -> Iterator[RefusedProbe]:
        name, api = unqualified(tried.name)
        if not FEATURES[name].is_optional:
            return
        baseline = self._view.baseline.of(tried.model)
        served_styles = {_style(exchange.op) for exchange in tried.exchanges}
        refusals = [
            exchange
            for exchange in self._failures
            if exchange.op.api == (api or baseline.api)
            and self._view.baseline.of(apis.promises_of(exchange.op).model) is baseline
            and _probes_for(exchange.op, name, baseline_on(baseline, exchange.op.api))
            and _style(exchange.op) not in served_styles
        ]
        self._failures = [exchange for exchange in self._failures if exchange not in refusals]
        for exchange in refusals:
            for symptom in self._view.symptoms_of(exchange):
                if symptom.code == "server-error":
                    yield _refusal(symptom, exchange, tried.name)


def _refusal(symptom: Symptom, exchange: Exchange, name: str) -> RefusedProbe:
    error = exchange.reply.error
    assert error is not None
    title = f"The probe of {name} is refused with a server error: {clip(headline(error.message), 100)}"
    promised = "A feature that the server lacks is refused with a 4xx."
    words = (
        f"Every trial of {name} failed, while requests without it were served. "
        "If the server should have it, name it in `require`."
    )
    return RefusedProbe(exchange.row.key, replace(symptom, title=title, promised=promised, confidence="hint"), words)


def _probes_for(op: Op, name: str, baseline: Baseline) -> bool:
    """Whether the feature's being refused would explain the failure of this request."""
    if name == "stop_token_ids" and apis.promises_of(op).logit_bias and baseline.enforces("logit_bias"):
        return False  # The field was taken without the bias. What fails here is the stop itself.
    if name == "images":
        return any(part.kind == "image" for turn in apis.APIS[op.api].conversation(op.body) for part in turn.media)
    if name == "logprobs":
        return apis.promises_of(op).logprobs
    return name in features_of(op)


def _style(op: Op) -> str:
    """A constraint is tried in each vendor's fields, and each of those is taken or refused by itself."""
    constraint = apis.promises_of(op).constraint
    return constraint.style if constraint else ""
