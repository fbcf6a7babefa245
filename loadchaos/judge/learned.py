"""What is known of the server, as the history has shown it so far.

Measurements, such as speeds, sizes and habits, come from `Learned` events. The verdict on a feature is worked out here
from the trials in its `FeatureTried`, during a run and when a stored run is judged again.

Each `Learned` is a copy of the whole baseline, so it also repeats the verdicts that its run had reached by then. Once a
feature's trials have been seen, those copies are overruled.
"""

from msgspec.structs import replace

from loadchaos.data import events
from loadchaos.data.baseline import Baseline, Feature
from loadchaos.data.events import Event
from loadchaos.judge.feature_verdicts import verdict_on
from loadchaos.traffic.per_api import unqualified


class Knowledge:
    reads: tuple[type[Event], ...] = (events.Learned, events.FeatureTried, events.StrangersSeen)

    def __init__(self) -> None:
        self.baseline = Baseline()
        self._verdicts: dict[str, dict[str, Feature | None]] = {}
        """For each model, the features that have been tried. None stands for one whose trials settle nothing."""

    def take(self, event: Event) -> None:
        match event:
            case events.Learned():
                self.baseline = self._with_verdicts(event.baseline)
            case events.FeatureTried():
                verdict = verdict_on(event, self.baseline.of(event.model))
                self._verdicts.setdefault(event.model, {})[event.name] = verdict
                self.baseline = self._with_verdicts(self.baseline)
            case events.StrangersSeen():
                self.baseline = replace(self.baseline, shared=True)

    def _with_verdicts(self, baseline: Baseline) -> Baseline:
        for model, verdicts in self._verdicts.items():
            if model in baseline.others:
                other = _overruled(baseline.others[model], verdicts)
                baseline = replace(baseline, others=baseline.others | {model: other})
            else:
                baseline = _overruled(baseline, verdicts)
        return baseline


def _overruled(baseline: Baseline, verdicts: dict[str, Feature | None]) -> Baseline:
    features = {name: feature for name, feature in (baseline.features | verdicts).items() if feature}
    baseline = replace(baseline, features=features)
    forcing = [key for key in verdicts if unqualified(key)[0] == "logit_bias"]
    if forcing and not any(map(baseline.enforces, forcing)):
        # Checks take the text of the forced token as proof that it can be forced.
        return replace(baseline, forced_token=0, forced_text="")
    return baseline
