"""The rounds that each `mode` of a profile plays. A gateway's test has no model to fit a load to, and stands apart."""

from loadchaos.campaigns import capacity, hunt, nightly, steady
from loadchaos.campaigns.campaign import Mode

MODES: dict[str, Mode] = {"load": steady.run, "hunt": hunt.run, "nightly": nightly.run, "capacity": capacity.run}
