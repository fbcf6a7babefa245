"""The profile's thresholds."""

from collections.abc import Iterator

from loadchaos.data import histogram
from loadchaos.data.finding import Symptom
from loadchaos.data.profile import Limits, Slo
from loadchaos.data.tally import Tally


def check(slo: Slo, tally: Tally, seconds: float) -> Iterator[Symptom | str]:
    """A symptom for each threshold that was missed, and a reason for each that could not be measured."""
    scope = f" of {slo.workload}" if slo.workload else ""
    for name, limit, value, form in _figures(slo, tally, seconds):
        if limit is None:
            continue
        is_floor = name.endswith("/s")
        if value is None:
            yield f"the threshold on {name}{scope} could not be checked: no request measured it"
        elif value < limit if is_floor else value > limit:
            promise = f"{'At least' if is_floor else 'At most'} {form.format(limit)}."
            title = f"{name}{scope} is {form.format(value)}, against a threshold of {form.format(limit)}"
            yield Symptom("slo", name + scope, title, promise, form.format(value))


def _figures(slo: Slo, tally: Tally, seconds: float) -> Iterator[tuple[str, float | None, float | None, str]]:
    for name in ("ttft", "itl", "tpot", "e2e"):
        for percentile in Limits.__struct_fields__:
            value = histogram.percentile_s(getattr(tally, name), float(percentile[1:]))
            yield f"{name} {percentile}", getattr(getattr(slo, name), percentile), value, "{:.4g} s"
    yield "tokens/s", slo.min_tokens_per_s, tally.tokens / seconds if seconds else None, "{:,.1f}"
    yield "requests/s", slo.min_requests_per_s, tally.completed / seconds if seconds else None, "{:,.2f}"
    yield "error rate", slo.max_error_rate, tally.failed / tally.sent if tally.sent else None, "{:.2%}"
    yield "shed rate", slo.max_shed_rate, tally.shed / tally.sent if tally.sent else None, "{:.2%}"
