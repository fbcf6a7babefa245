"""What a run did and did not test, in the one arrangement that every report shows."""

from dataclasses import dataclass

from loadchaos.data.baseline import Support
from loadchaos.data.text import counted, percent
from loadchaos.report.summary import Summary
from loadchaos.traffic.features import FEATURES
from loadchaos.traffic.ingredients import INGREDIENTS
from loadchaos.traffic.per_api import unqualified

TESTED_NOTE = "Each number is how often the check could have failed; what did fail is a finding."
_SUPPORT: dict[Support, str] = {
    "enforced": "works",
    "accepted": "no error, but not seen to work",
    "refused": "refused",
    "absent": "not there",
}


@dataclass(frozen=True)
class Checks:
    tested: list[tuple[str, str, str]]
    """Each check with its count and its note. Both are empty for what was not counted."""
    untested: dict[str, list[str]]
    """The checks that share each reason. What was not counted has its reason in its own sentence, and none here."""

    @property
    def untested_count(self) -> int:
        return sum(map(len, self.untested.values()))

    @property
    def tested_sentences(self) -> list[str]:
        return [check + f": {count}" * bool(count) + f" ({note})" * bool(note) for check, count, note in self.tested]


def checks(summary: Summary) -> Checks:
    untested: dict[str, list[str]] = {}
    for entry in summary.coverage:
        if not entry.judged:
            untested.setdefault(entry.why, []).append(entry.check)
    tested = [(entry.check, f"{entry.judged:,}", entry.note) for entry in summary.coverage if entry.judged]
    for uncounted in summary.uncounted:
        if uncounted.was_tested:
            tested.append((uncounted.text, "", ""))
        else:
            untested.setdefault("", []).append(uncounted.text)
    return Checks(tested, untested)


def basis(summary: Summary) -> str:
    """How much the verdict rests on, in one sentence."""
    found = checks(summary)
    parts = [f"{counted(summary.judged, 'reply', 'replies')} checked"]
    if every := len(found.tested) + found.untested_count:
        parts.append(f"{len(found.tested):,} of {counted(every, 'check')} tested")
    start = "This pass rests on" if summary.verdict == "pass" else "The run had"
    return f"{start} {', '.join(parts)}, and {counted(summary.requests.cancelled, 'request')} cancelled on purpose."


def verified(summary: Summary) -> list[tuple[str, str]]:
    """How much of the load was computed a second time, and what that showed."""
    found = summary.verified
    if found is None or summary.gateway:
        return []
    extent = ["none of the load's replies"]
    if found.replies:
        amount = f"{counted(found.replies, 'reply', 'replies')}, {counted(found.tokens, 'token')}"
        extent = [f"{percent(found.share)} of the finished output ({amount})"]
        if found.smallest_error is not None:
            extent.append(f"a shift of more than {found.smallest_error:.2g} in a logprob would have been seen")
        if found.rules_out:
            extent.append(f"a fault that spoils 1 reply in {found.rules_out:,} is ruled out, with 95% confidence")
    facts = [("Verified", "; ".join(extent))]
    if found.proven or found.cleared or found.open:
        facts.append(("Suspects", f"{found.proven:,} proven wrong, {found.cleared:,} cleared, {found.open:,} open"))
    if found.mean_abs_logprob_diff is not None and found.kl_k3 is not None:
        figures = f"mean absolute logprob difference {found.mean_abs_logprob_diff:.3g}, KL (K3) {found.kl_k3:.3g}"
        facts.append(("Mismatch", f"between decode and prefill, for each token: {figures}"))
    return facts


def ignored(summary: Summary) -> str:
    """The request options that the server takes without an error, and that showed no effect when they were tried."""
    names = [
        name
        for name, feature in summary.features.items()
        if feature.support == "accepted" and name in FEATURES and FEATURES[name].trial
    ]
    start = "These request options gave no error but were not seen to work, so the server may ignore them"
    return f"{start}: {', '.join(names)}." if names else ""


def features_table(summary: Summary) -> list[list[str]]:
    """What may be ignored comes first."""
    rows = [
        [
            name,
            FEATURES[own].description if (own := unqualified(name)[0]) in FEATURES else "",
            ": ".join(filter(None, [_SUPPORT[feature.support], feature.why])),
        ]
        for name, feature in sorted(summary.features.items(), key=lambda item: item[1].support != "accepted")
    ]
    return [["Feature", "What it means", "On this server"], *rows]


def traits(names: list[str]) -> str:
    """Ingredients in plain words, each with the name that a profile knows it by."""
    return "; ".join(f"{_phrase(INGREDIENTS[n].description)} ({n})" if n in INGREDIENTS else n for n in names)


def mixing(summary: Summary) -> str:
    done, possible, kinds = len(summary.pairs.exercised), summary.pairs.possible, len(summary.pairs.ingredients)
    if not possible:
        return ""
    return f"{kinds:,} kinds of request; {done:,} of their {possible:,} combinations of two were in flight at once"


def mixing_table(summary: Summary) -> list[list[str]]:
    """For each of a hunt's ingredients, what it is and how many of the others it met."""
    names, rows = summary.pairs.ingredients, []
    for name in names:
        met = sum(name in pair for pair in summary.pairs.exercised)
        rows.append(
            [
                name,
                INGREDIENTS[name].description if name in INGREDIENTS else "",
                f"{met} of {len(names) - 1} other kinds",
            ]
        )
    return [["Kind of request", "What it means", "In flight together with"], *rows]


def _phrase(sentence: str) -> str:
    return sentence[:1].lower() + sentence[1:].removesuffix(".")
