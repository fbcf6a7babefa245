"""Which of one reply's symptoms are separate faults. One cause often fails several checks: garbage is also bad JSON."""

from loadchaos.data.finding import Symptom

_SHAPE = {"bad-json", "bad-tool-call", "slo"}
"""What any damage to the text may break."""
_COUNT = {"lost-output", "protocol usage-low", "stream-cut invented-stop"}
"""The text does not match its count of tokens."""
_OVERRUN = {"runaway stop", "runaway stop-token", "runaway json"}
_MISPLACED = {"protocol sum", "protocol item-changed", "protocol sequence", "protocol list-index"}
_UNREADABLE = _SHAPE | _COUNT | {"protocol usage-missing", "protocol no-done", "protocol index"}

_EFFECTS: dict[str, set[str]] = {
    "protocol not-json": _UNREADABLE,
    "protocol too-deep": _UNREADABLE,
    "protocol wrong-type": _UNREADABLE,
    "protocol stray-line": _UNREADABLE,
    "protocol after-end": _SHAPE | _COUNT | {"protocol two-finishes", "protocol index"},
    "protocol two-finishes": _SHAPE | _COUNT | {"protocol index"},
    "protocol order": _SHAPE | _COUNT | _MISPLACED,
    "protocol block-index": _SHAPE | _COUNT | {"protocol order", "protocol delta-type"},
    "protocol after-terminal": _SHAPE | _COUNT,
    "protocol cut-item": {"protocol early-length"},
    "protocol unnumbered": {"protocol sequence"},
    "protocol call-id": {"protocol item-id"},
    "protocol vector-index": {"cross-talk", "corruption", "protocol vector-tokens"},
    "degenerate vector-norm": {"corruption"},
    "protocol not-a-stream": {"protocol no-done"},
    "protocol index": _SHAPE | _COUNT | _OVERRUN | {"runaway max-tokens", "protocol early-length"},
    "protocol choice-unfinished": _OVERRUN,
    "protocol usage-sum": _COUNT | {"runaway max-tokens", "protocol early-length"},
    "protocol usage-low": {"protocol early-length"},
    "stream-cut loop": {"degenerate"},
    "runaway endless": _OVERRUN | {"degenerate"},
    "runaway max-tokens": {"lost-output"},
    "cross-talk": _SHAPE | _COUNT | _OVERRUN | {"cross-talk", "degenerate loop", "degenerate salad"},
    "degenerate": _SHAPE | _COUNT | _OVERRUN | {"degenerate", "bad-encoding replaced"},
    "bad-encoding": _SHAPE | _COUNT | {"bad-encoding"},
    "markup-leak": _SHAPE | _COUNT | {"runaway json"},
    "runaway": {"slo"},
    "runaway json": {"lost-output"},
    "runaway stop-token": _SHAPE | _OVERRUN,
    "lost-output": _SHAPE | {"protocol early-length"},
    "bad-json": {"slo"},
    "bad-tool-call": {"slo"},
}
"""For a code, or a code and a cause, the symptoms that it may bring with it."""


def independent(symptoms: list[Symptom]) -> list[Symptom]:
    """Of a cause and its effects, the surest is kept, and of equally sure ones the first."""
    if len(symptoms) < 2:
        return symptoms
    kept: list[Symptom] = []
    for symptom in sorted(symptoms, key=lambda found: ("certain", "control", "hint").index(found.confidence)):
        if not any(_explains(other, symptom) or _explains(symptom, other) for other in kept):
            kept.append(symptom)
    return kept


def _names(symptom: Symptom) -> tuple[str, str]:
    return symptom.code, f"{symptom.code} {symptom.cause}"


def _explains(cause: Symptom, effect: Symptom) -> bool:
    names = _names(effect)
    return _names(cause) == names or any(not _EFFECTS.get(name, set()).isdisjoint(names) for name in _names(cause))
