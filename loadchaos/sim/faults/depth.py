"""Faults that need deep traffic: long sessions, long prompts and replies, or a full KV cache."""

from loadchaos.sim import edits
from loadchaos.sim.behaviour import Behaviour
from loadchaos.sim.jobs import Job, Piece, Sequence
from loadchaos.sim.request import Refusal
from loadchaos.sim.words import Token

_LONG_PROMPT = 2048


class CacheLostAfterCancel(Behaviour):
    cancels = 0

    def on_disconnect(self, job: Job) -> bool:
        self.cancels += 1
        return True

    def on_request(self, job: Job) -> bool:
        job.params.reads_cache &= self.cancels < 10
        return True


class CacheLostInLongSessions(Behaviour):
    def on_request(self, job: Job) -> bool:
        job.params.reads_cache &= job.params.turns < 12
        return True


class Turn40Error(Behaviour):
    def on_request(self, job: Job) -> bool:
        if job.params.turns >= 40:
            raise Refusal(500, "maximum recursion depth exceeded while rendering the chat template")
        return True


class OverlongSession500(Behaviour):
    def on_refusal(self, refusal: Refusal) -> None:
        if refusal.cause == "too-long" and refusal.turns >= 3:
            refusal.status, refusal.message, refusal.cause = 500, "pop from empty list", ""


class LongReplyUtf8(Behaviour):
    def on_token(self, sequence: Sequence, piece: Piece) -> Piece:
        if sequence.generated > 2000 and not piece.text.isascii() and self.when_batched(sequence, 0.5):
            return piece._replace(text=edits.split_last_character(piece.text))
        return piece


class CancelledPrefillsLeak(Behaviour):
    cancels = 0

    def on_disconnect(self, job: Job) -> bool:
        pool = self.engine.pools[job.replica]
        for sequence in job.sequences:
            if job.params.prompt_tokens >= _LONG_PROMPT and sequence in self.engine.running and not sequence.generated:
                self.cancels += 1
                if self.cancels >= 3 and pool.used < 0.75 * pool.capacity:
                    pool.used += pool.blocks_for(job.params.prompt_tokens)
        return True


class ControlTokenLeak(Behaviour):
    def on_prefill_done(self, sequence: Sequence) -> None:
        params, completion = sequence.params, sequence.completion
        is_text = not (params.grammar or completion.calls or completion.endless)
        if is_text and params.prompt_tokens >= _LONG_PROMPT and self.when_batched(sequence, 0.5):
            marker = Token(self.engine.rng.choice(("<|im_start|>", "<s>")))
            completion.tokens.insert(len(edits.thinking(sequence)) + 3, marker)


HOOKS: dict[str, type[Behaviour]] = {
    "cache-lost-after-cancel": CacheLostAfterCancel,
    "cache-lost-in-long-sessions": CacheLostInLongSessions,
    "turn-40-error": Turn40Error,
    "overlong-session-500": OverlongSession500,
    "long-reply-utf8": LongReplyUtf8,
    "cancelled-prefills-leak": CancelledPrefillsLeak,
    "control-token-leak": ControlTokenLeak,
}
