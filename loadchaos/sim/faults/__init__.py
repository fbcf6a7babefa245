"""The faults, as hooks on the healthy engine. The catalog says what triggers each."""

from loadchaos.sim.behaviour import Behaviour
from loadchaos.sim.faults import corruption, crashes, depth, errors, output, resources

FAULT_HOOKS: dict[str, type[Behaviour]] = (
    crashes.HOOKS | errors.HOOKS | resources.HOOKS | output.HOOKS | depth.HOOKS | corruption.HOOKS
)
