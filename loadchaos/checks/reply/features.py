"""What the baseline's trials show of the server's features."""

from collections.abc import Iterator

from msgspec.structs import replace

from loadchaos.apis import APIS, promises_of
from loadchaos.checks.reply.case import around
from loadchaos.checks.reply.failed_probes import FailedProbes
from loadchaos.data.baseline import Feature, Support
from loadchaos.data.coverage import Check, Coverage
from loadchaos.data.events import Event, FeatureTried, Probed
from loadchaos.data.exchange import Exchange
from loadchaos.data.finding import Confidence, Symptom
from loadchaos.judge.check import Occurrence, Said, ServerCheck, covered
from loadchaos.judge.feature_verdicts import telling_trials
from loadchaos.judge.tolerances import STOP_OVERHANG
from loadchaos.judge.view import View
from loadchaos.traffic.features import FEATURES
from loadchaos.traffic.per_api import unqualified

_REQUIRE = "name it in `require` to fail the run without it"
_WHY_NOT: dict[Support, str] = {
    "accepted": "Not seen to work: {}. Requests that use it are judged as plain replies. "
    f"Check the server's flags, or {_REQUIRE}.",
    "refused": f"Refused: {{}}. Requests that need it are left out. Turn it on in the server, or {_REQUIRE}.",
    "absent": f"Missing: {{}}. Requests that need it are left out. Use a server that has it, or {_REQUIRE}.",
}
_NOT_PROBED = (
    "Not probed: the baseline ran out of time. Requests that use it are left out, or judged as plain replies. "
    "Give the run a longer duration, or name it in `require`."
)


class Features(ServerCheck):
    reads = (FeatureTried, Probed)

    def __init__(self, view: View) -> None:
        super().__init__(view)
        self._coverage: list[Coverage] = []
        self._failed_probes = FailedProbes(view)

    def take(self, event: Event) -> Iterator[Said]:
        if isinstance(event, Probed):
            self._failed_probes.note(event.exchange)
            return
        assert isinstance(event, FeatureTried)
        if event.is_in_doubt:
            return
        yield from self._failed_probes.settle(event)
        view, baseline = self.view, self.view.baseline.of(event.model)
        found, (name, api) = baseline.features.get(event.name), unqualified(event.name)
        of_model = "" if baseline is view.baseline else f" with the model {event.model}"
        of_model = f" on the {APIS[api].title} API{of_model}" if api else of_model
        self._coverage.append(_coverage(name, event, found, of_model))
        for exchange in event.refused:
            for symptom in view.symptoms_of(exchange):
                yield Occurrence.of(_refused_in_one_shape(symptom, event, exchange), exchange)
        if name == "stop" and APIS[api or baseline.api].has_stops and not baseline.enforces(event.name):
            confidence: Confidence = "certain" if "stop" in view.profile.require else "hint"
            for exchange in event.exchanges:
                for symptom in _ignored_stops(exchange, confidence, of_model):
                    yield Occurrence.of(symptom, exchange)

    def coverage(self) -> list[Coverage]:
        return self._coverage


def _coverage(name: str, event: FeatureTried, found: Feature | None, of_model: str) -> Coverage:
    feature = FEATURES[name]
    name = f"The feature {name} works{of_model} ({feature.description[0].lower()}{feature.description[1:-1]})"
    if found is None:
        return covered(Check(name, feature.code, _NOT_PROBED), 0)
    if found.support == "enforced":
        return covered(Check(name, feature.code, ""), len(telling_trials(event)))
    return covered(Check(name, feature.code, _WHY_NOT[found.support].format(found.why.rstrip("."))), 0)


def _refused_in_one_shape(symptom: Symptom, event: FeatureTried, exchange: Exchange) -> Symptom:
    """The request is valid, since the server took it with another limit or with streaming switched."""
    promises = promises_of(exchange.op)
    shape = f"{'streamed' if promises.streamed else 'not streamed'} and with a limit of {promises.max_tokens} tokens"
    promise = f"A request with {event.name} that is served in another shape is also served {shape}."
    return replace(symptom, promised=promise, confidence="certain")


def _ignored_stops(exchange: Exchange, confidence: Confidence, of_model: str) -> Iterator[Symptom]:
    text, title = exchange.reply.first.content, f"The server ignores stop strings{of_model}"
    for stop in promises_of(exchange.op).stops:
        if len(text.partition(stop)[2]) > STOP_OVERHANG:
            promise, seen = f"The reply ends at {stop!r}.", around(text, stop)
            yield Symptom("runaway", "stop ignored", title, promise, seen, confidence, "content", stop)
