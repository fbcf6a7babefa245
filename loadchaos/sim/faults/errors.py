"""Faults that fail or cut valid requests, or break the protocol around a good answer."""

import time
import zlib

from loadchaos.sim import edits, log
from loadchaos.sim.behaviour import Behaviour
from loadchaos.sim.jobs import Job, Piece, Sequence
from loadchaos.sim.request import Refusal


class Breaker(Behaviour):
    failures = 0

    def on_refusal(self, refusal: Refusal) -> None:
        self.failures += refusal.cause == "too-long"

    def on_request(self, job: Job) -> bool:
        if self.failures >= 5:
            raise Refusal(503, "No available workers (all circuits open or unhealthy)")
        return True


class MixedBatchError(Behaviour):
    def on_prefill_done(self, sequence: Sequence) -> None:
        plain = [other.job for other in self.engine.neighbours(sequence.job) if other.params.plain]
        if sequence.params.grammar and plain:
            for job in (sequence.job, plain[-1]):
                self.engine.fail(job, Refusal(500, "Request failed during generation: list index out of range"))


class FirstTokenStop(Behaviour):
    def on_token(self, sequence: Sequence, piece: Piece) -> Piece:
        if sequence.generated == 1 and piece.finish == "stop":
            self.engine.fail(sequence.job, Refusal(500, "Prefill finished without disaggregated params"))
        return piece


class NodeId(Behaviour):
    def on_request(self, job: Job) -> bool:
        raise Refusal(500, "node_id must be in range [0, 256)")


class DuplicateId(Behaviour):
    def on_request(self, job: Job) -> bool:
        for other in self.engine.open:
            if job.params.request_id and other.params.request_id == job.params.request_id and not other.over:
                message = f"KeyError: '{job.params.request_id}'"
                self.engine.fail(other, Refusal(500, message))
                raise Refusal(500, message)
        return True


class UploadAbort(Behaviour):
    failures_left = 0

    def on_upload_aborted(self) -> None:
        self.failures_left = 3

    def on_request(self, job: Job) -> bool:
        if self.failures_left:
            self.failures_left -= 1
            raise Refusal(500, "The receive buffer holds bytes of another request")
        return True


class FsmLog(Behaviour):
    quiet_until = 0.0

    def on_prefill_done(self, sequence: Sequence) -> None:
        mixed = sequence.params.grammar and any(other.params.plain for other in self.engine.neighbours(sequence.job))
        if mixed and time.monotonic() >= self.quiet_until:
            self.quiet_until = time.monotonic() + 1
            log.traceback(
                "backend_xgrammar.py:160",
                f"Failed to advance FSM for request chatcmpl-{self.engine.rng.getrandbits(64):016x} for tokens 198.",
                "AssertionError: the matcher rejected a token that its own bitmask allowed",
                ("v1/core/sched/scheduler.py", 801, "update_from_output", "grammar.accept_tokens(req_id, token_ids)"),
                ("v1/structured_output/backend_xgrammar.py", 158, "accept_tokens", "assert matcher.accept(token)"),
            )


class StreamCut(Behaviour):
    def on_token(self, sequence: Sequence, piece: Piece) -> Piece:
        halfway = max(2, min(len(sequence.completion.tokens), sequence.params.max_tokens) // 2)
        if sequence.params.stream and sequence.generated == halfway and self.when_batched(sequence, 0.2):
            self.engine.fail(sequence.job, None)
        return piece


class MultibytePanic(Behaviour):
    def on_token(self, sequence: Sequence, piece: Piece) -> Piece:
        if piece.finish == "length" and sequence.params.stream and edits.cut_call(sequence) is not None:
            sent = "".join(token.text for token in sequence.completion.tokens[: sequence.generated])
            if not sent.isascii():
                log.line("thread 'tokio-runtime-worker' panicked at lib/llm/src/protocols/openai/jail.rs:612:41:")
                log.line(f"byte index {len(sent)} is not a char boundary")
                self.engine.fail(sequence.job, None)
        return piece


class WrongIndex(Behaviour):
    def on_token(self, sequence: Sequence, piece: Piece) -> Piece:
        if not (piece.finish and piece.choice and sequence.params.stream):
            return piece
        sequence.job.deliver(piece._replace(finish=None))
        return Piece(0, "hidden", "", finish=piece.finish)


class UsageMismatch(Behaviour):
    def on_prefill_done(self, sequence: Sequence) -> None:
        sequence.job.usage_error = len(self.engine.neighbours(sequence.job))


class StreamPromptCount(Behaviour):
    def on_request(self, job: Job) -> bool:
        if job.params.stream and zlib.crc32(job.params.prompt.encode()) % 3 == 0:
            job.prompt_error = 3
        return True


class HistoryArgumentsDropped(Behaviour):
    def on_request(self, job: Job) -> bool:
        job.params.prompt_tokens -= job.params.history_argument_tokens
        return True


class ShutdownCutsStreams(Behaviour):
    def on_shutdown(self) -> None:
        self.engine.fail_all(None)


HOOKS: dict[str, type[Behaviour]] = {
    "breaker": Breaker,
    "mixed-batch-error": MixedBatchError,
    "first-token-stop": FirstTokenStop,
    "node-id": NodeId,
    "duplicate-id": DuplicateId,
    "upload-abort": UploadAbort,
    "fsm-log": FsmLog,
    "stream-cut": StreamCut,
    "multibyte-panic": MultibytePanic,
    "wrong-index": WrongIndex,
    "usage-mismatch": UsageMismatch,
    "stream-prompt-count": StreamPromptCount,
    "history-arguments-dropped": HistoryArgumentsDropped,
    "shutdown-cuts-streams": ShutdownCutsStreams,
}
