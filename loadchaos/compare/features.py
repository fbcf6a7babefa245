"""The features that a server has lost or gained."""

from msgspec import Struct

from loadchaos.data.baseline import SUPPORT_RANK, Baseline, Support

_WAS: dict[Support, str] = {
    "enforced": "worked",
    "accepted": "was taken without error",
    "refused": "was refused",
    "absent": "was absent",
}
_IS: dict[Support, str] = {
    "enforced": "works",
    "accepted": "has no visible effect",
    "refused": "is refused",
    "absent": "is absent",
}


class FeatureChange(Struct):
    name: str
    old: Support
    new: Support
    why: str

    @property
    def is_loss(self) -> bool:
        return SUPPORT_RANK[self.new] < SUPPORT_RANK[self.old]

    @property
    def is_gain(self) -> bool:
        return SUPPORT_RANK[self.new] > SUPPORT_RANK[self.old]

    @property
    def words(self) -> str:
        change = f"{self.name} {_WAS[self.old]}, and now {_IS[self.new]}"
        return f"{change} ({self.why})" if self.why else change


def feature_changes(old: Baseline, new: Baseline) -> list[FeatureChange]:
    """Of the features that were tried on both."""
    changes = []
    for name, was in old.features.items():
        now = new.features.get(name)
        if now is not None:
            changes.append(FeatureChange(name, was.support, now.support, now.why))
    return changes
