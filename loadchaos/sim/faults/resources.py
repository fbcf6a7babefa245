"""Faults that lose requests, capacity or speed."""

import time

from loadchaos.sim.behaviour import Behaviour
from loadchaos.sim.jobs import Job, Sequence
from loadchaos.sim.metrics import Stats
from loadchaos.sim.request import Refusal


class LostRequest(Behaviour):
    seen = 0
    lost: tuple[Job, ...] = ()

    def on_request(self, job: Job) -> bool:
        if not job.params.stream or len(self.engine.running) < 3:
            return True
        self.seen += 1
        self.lost = tuple(each for each in self.lost if each in self.engine.open)
        # Losing more than two at a time would use up a closed loop's clients, and would look like a hang.
        if self.seen % 10 or len(self.lost) >= 2:
            return True
        self.lost += (job,)
        job.comment_s = 0.5
        return False


class ContextEdgeHang(Behaviour):
    def on_request(self, job: Job) -> bool:
        return self.engine.settings.context - job.params.prompt_tokens > 16


class PrefillCancelIgnored(Behaviour):
    def on_disconnect(self, job: Job) -> bool:
        return job.generated > 0


class NonstreamCancelIgnored(Behaviour):
    def on_disconnect(self, job: Job) -> bool:
        return job.params.stream


class SlotLeak(Behaviour):
    share = 0.75
    held = 0

    def on_disconnect(self, job: Job) -> bool:
        engine = self.engine
        for sequence in job.sequences:
            if job.params.stream and sequence in engine.running and self.held < self.share * (engine.slots + self.held):
                self.held += 1
                engine.slots -= 1
        return True

    def on_stats(self, stats: Stats) -> None:
        stats.running += self.held


class SlotExhaustion(SlotLeak):
    share = 1.0


class KvLeak(Behaviour):
    leaked = 0.0

    def on_disconnect(self, job: Job) -> bool:
        if any(sequence.prefilled for sequence in job.sequences):
            self.leaked = min(0.95, self.leaked + 0.01)
        return True

    def on_stats(self, stats: Stats) -> None:
        stats.kv += self.leaked


class QuotaLeak(Behaviour):
    places = 24

    def on_disconnect(self, job: Job) -> bool:
        self.places -= 1
        return True

    def on_request(self, job: Job) -> bool:
        if self.places <= 0:
            raise Refusal(429, "Max parallel request limit reached: 24 of 24 in use.")
        return True


class GrammarMemory(Behaviour):
    grammars = 0

    def on_prefill_done(self, sequence: Sequence) -> None:
        self.grammars += sequence.params.grammar

    def on_stats(self, stats: Stats) -> None:
        stats.memory += self.grammars * 1e6


class HugeRequestFreeze(Behaviour):
    def on_request(self, job: Job) -> bool:
        if job.params.prompt_tokens > 8000:
            self.engine.paused_until = time.monotonic() + 4
        return True

    def on_refusal(self, refusal: Refusal) -> None:
        if refusal.cause == "too-long":
            self.engine.paused_until = time.monotonic() + 4


class Decay(Behaviour):
    served = 0

    def on_prefill_done(self, sequence: Sequence) -> None:
        self.served += 1

    def step_time_factor(self) -> float:
        return 1 + self.served / 3000


HOOKS: dict[str, type[Behaviour]] = {
    "lost-request": LostRequest,
    "context-edge-hang": ContextEdgeHang,
    "prefill-cancel-ignored": PrefillCancelIgnored,
    "nonstream-cancel-ignored": NonstreamCancelIgnored,
    "slot-leak": SlotLeak,
    "slot-exhaustion": SlotExhaustion,
    "kv-leak": KvLeak,
    "quota-leak": QuotaLeak,
    "grammar-memory": GrammarMemory,
    "huge-request-freeze": HugeRequestFreeze,
    "decay": Decay,
}
