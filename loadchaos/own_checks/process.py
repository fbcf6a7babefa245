"""Running a team's own checks on exchanges. It blocks, so a run calls it from a thread."""

import os
import select
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress

import msgspec

from loadchaos import apis, views
from loadchaos.data.errors import UsageError
from loadchaos.data.events import OwnChecksRan, OwnFailure
from loadchaos.data.exchange import Choice, Exchange

_LOADING_S, HANG_S = 60.0, 5.0


def is_checkable(exchange: Exchange) -> bool:
    row, reply = exchange.row, exchange.reply
    is_whole = row.outcome == "completed" and bool(reply.choices) and not (reply.error or reply.vectors)
    return is_whole and not (row.probe or exchange.op.expect.invalid)


def _views(exchange: Exchange, choice: Choice) -> tuple[views.Request, views.Reply]:
    op, row, usage, promises = exchange.op, exchange.row, exchange.reply.usage, apis.promises_of(exchange.op)
    turns = apis.APIS[op.api].conversation(op.body) or apis.turns_of(op)
    messages = tuple(views.Message(turn.role, turn.text) for turn in turns if turn.text)
    return views.Request(row.workload, op.api, promises.model, messages, promises.streamed, op.body), views.Reply(
        text=choice.content,
        reasoning=choice.reasoning,
        calls=tuple(views.Call(call.name, call.arguments) for call in choice.calls),
        finish_reason=choice.finish or "",
        prompt_tokens=usage.prompt_tokens if usage else None,
        output_tokens=usage.completion_tokens if usage else None,
        first_token_s=None if row.first is None else row.first - row.sent,
        seconds=(row.end or row.sent) - row.sent,
    )


class CheckProcess:
    def __init__(self, sources: list[str]) -> None:
        """Raises UsageError if the checks cannot be loaded."""
        self._sources, self._pending, self._is_closed = sources, b"", False
        self.names = self._start()
        self._working = list(self.names)

    def _start(self) -> list[str]:
        # A module's name is looked for in the working directory too, but not before loadchaos has been imported.
        code = "import sys; from loadchaos.own_checks.child import main; sys.path.append(''); main()"
        command = [sys.executable, "-P", "-B", "-c", code, *self._sources]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
        self._pending = b""
        names = self._read(_LOADING_S) or ["", f"they did not load within {_LOADING_S:.0f} s, or ended the process"]
        if not names[0]:
            self.close()
            raise UsageError(f"checks: {names[1]}")
        return names

    def _read(self, within_s: float) -> list[str] | None:
        assert self._process.stdout is not None
        descriptor, deadline = self._process.stdout.fileno(), time.monotonic() + within_s
        while b"\n" not in self._pending:
            is_ready = select.select([descriptor], [], [], max(0, deadline - time.monotonic()))[0]
            if not (is_ready and (piece := os.read(descriptor, 1 << 16))):
                return None
            self._pending += piece
        line, _, self._pending = self._pending.partition(b"\n")
        return msgspec.json.decode(line, type=list[str])

    def run(self, exchanges: list[Exchange], at: float) -> OwnChecksRan:
        ran, judged = OwnChecksRan(at, {}), Counter(dict.fromkeys(self.names, 0))
        for exchange in exchanges:
            for choice in exchange.reply.choices.values():
                for name, (outcome, words) in self._ask(msgspec.json.encode(_views(exchange, choice))).items():
                    judged[name] += outcome in ("passed", "failed")
                    if outcome == "failed":
                        ran.failures.append(OwnFailure(name, words, exchange))
                    elif outcome == "broke":
                        ran.broken.append((name, words))
        ran.judged = dict(judged)
        return ran

    def _ask(self, line: bytes) -> dict[str, list[str]]:
        """A check that hangs or ends its process is not run again. The others go on in a new process."""
        results: dict[str, list[str]] = {}
        while not self._is_closed and (wanted := [name for name in self._working if name not in results]):
            assert self._process.stdin is not None
            with suppress(BrokenPipeError):
                self._process.stdin.write(msgspec.json.encode(wanted) + b"\t" + line + b"\n")
                self._process.stdin.flush()
            for name in wanted:
                if (result := self._read(HANG_S)) is None:
                    results[name] = [
                        "broke",
                        f"it ended its process or did not return within {HANG_S:.0f} s, and was not run again",
                    ]
                    self._working.remove(name)
                    self._restart()
                    break
                results[name] = result
        return results

    def _restart(self) -> None:
        self._end()
        with suppress(UsageError):
            if self._working and not self._is_closed:
                self._start()

    def _end(self) -> None:
        self._process.kill()
        with suppress(BrokenPipeError), self._process:
            pass

    def close(self) -> None:
        self._is_closed = True
        self._end()
