"""The faults, as hooks on the healthy engine. The catalog says what triggers each."""

from loadchaos.sim.faults import crashes, errors, output, resources
from loadchaos.sim.hooks import Hook

FAULT_HOOKS: dict[str, type[Hook]] = crashes.HOOKS | errors.HOOKS | resources.HOOKS | output.HOOKS
