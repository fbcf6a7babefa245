"""Running a team's own checks on exchanges. It blocks, so a run calls it from a thread."""

import json
import os
import select
import shlex
import subprocess
import sys
import threading
import time
from contextlib import suppress
from http import HTTPStatus

import msgspec

from loadchaos import apis, keeper, views
from loadchaos.data.errors import UsageError
from loadchaos.data.events import OwnChecksRan, OwnFailure
from loadchaos.data.exchange import Choice, Exchange, Row
from loadchaos.data.op import Op

_LOADING_S, HANG_S = 60.0, 5.0


def may_be_checkable(op: Op, row: Row) -> bool:
    """As far as can be told without the reply."""
    is_served = row.outcome == "completed" and row.status < HTTPStatus.MULTIPLE_CHOICES
    return is_served and apis.APIS[op.api].generates and not (row.probe or op.expect.invalid)


def is_checkable(exchange: Exchange) -> bool:
    return may_be_checkable(exchange.op, exchange.row) and bool(exchange.reply.choices) and not exchange.reply.error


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
        logprobs=tuple(
            views.Logprob(entry.token, entry.logprob, tuple((top.token, top.logprob) for top in entry.top))
            for entry in choice.logprobs
        ),
        token_ids=tuple(choice.token_ids),
        raw=exchange.raw or None,
    )


class _Child:
    """One process that runs the checks, and the keeper that ends it."""

    def __init__(self, sources: list[str]) -> None:
        # A module's name is looked for in the working directory too, but not before loadchaos has been imported.
        code = "import sys; from loadchaos.checks.own.child import main; sys.path.append(''); main()"
        (requests_out, requests_in), (results_out, results_in) = os.pipe(), os.pipe()
        childs_ends = [str(requests_out), str(results_in)]
        python = [sys.executable, "-P", "-B"]
        self._keeper = subprocess.Popen(
            [*python, "-m", keeper.__name__, *childs_ends],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
            pass_fds=[requests_out, results_in],
            bufsize=0,
        )
        os.close(requests_out)
        os.close(results_in)
        self._input, self._output, self._pending = os.fdopen(requests_in, "wb"), os.fdopen(results_out, "rb"), b""
        command = shlex.join(["exec", *python, "-c", code, *childs_ends, *sources])
        assert self._keeper.stdin
        self._keeper.stdin.write(json.dumps(command).encode() + b"\n")

    def write(self, line: bytes) -> None:
        with suppress(BrokenPipeError):
            self._input.write(line + b"\n")
            self._input.flush()

    def read(self, within_s: float) -> list[str] | None:
        """None if the process has ended, or does not answer in time."""
        descriptor, deadline = self._output.fileno(), time.monotonic() + within_s
        while b"\n" not in self._pending:
            is_ready = select.select([descriptor], [], [], max(0, deadline - time.monotonic()))[0]
            if not (is_ready and (piece := os.read(descriptor, 1 << 16))):
                return None
            self._pending += piece
        line, _, self._pending = self._pending.partition(b"\n")
        return msgspec.json.decode(line, type=list[str])

    def kill(self) -> None:
        """A thread that waits in `read` then returns."""
        assert self._keeper.stdin
        self._keeper.stdin.close()
        self._keeper.wait()

    def close(self) -> None:
        self.kill()
        self._output.close()
        with suppress(BrokenPipeError):
            self._input.close()


class CheckProcess:
    """`load` and `run` block. Another thread may cut them short with `stop` or `close`."""

    def __init__(self, sources: list[str]) -> None:
        self.names: list[str] = []
        self._working: list[str] = []
        self._sources, self._is_stopped = sources, False
        self._child = _Child(sources)
        self._in_use = threading.Lock()
        self._replacing_child = threading.Lock()

    def load(self) -> None:
        """Raises UsageError if the checks cannot be loaded."""
        with self._in_use:
            names = self._read_names()
        if not names[0]:
            raise UsageError(f"checks: {names[1]}")
        self.names, self._working = names, list(names)

    def _read_names(self) -> list[str]:
        """If they did not load, the first is empty and the second says why."""
        names = None if self._is_stopped else self._child.read(_LOADING_S)
        return names or ["", f"they did not load within {_LOADING_S:.0f} s, or ended the process"]

    def run(self, exchanges: list[Exchange], at: float) -> OwnChecksRan:
        judged, skipped, missed = (dict.fromkeys(self.names, 0) for _ in range(3))
        ran = OwnChecksRan(at, judged, skipped=skipped, missed=missed)
        for exchange in exchanges:
            for choice in exchange.reply.choices.values():
                with self._in_use:
                    results = self._ask(msgspec.json.encode(_views(exchange, choice)))
                for name in self.names:
                    match results.get(name):
                        case None:
                            missed[name] += 1
                        case "skipped", _:
                            skipped[name] += 1
                        case "broke", words:
                            ran.broken.append((name, words))
                        case outcome, words:
                            judged[name] += 1
                            if outcome == "failed":
                                ran.failures.append(OwnFailure(name, words, exchange))
        return ran

    def _ask(self, line: bytes) -> dict[str, list[str]]:
        """A check that hangs or ends its process is not run again. The others go on in a new process."""
        results: dict[str, list[str]] = {}
        while not self._is_stopped and (wanted := [name for name in self._working if name not in results]):
            self._child.write(msgspec.json.encode(wanted) + b"\t" + line)
            for name in wanted:
                result = self._child.read(HANG_S)
                if result is None:
                    results |= self._drop(name)
                    break
                results[name] = result
        return results

    def _drop(self, name: str) -> dict[str, list[str]]:
        """Returns the results of the checks that will not run again."""
        with self._replacing_child:
            if self._is_stopped:
                return {}
            self._working.remove(name)
            self._child.close()
            if self._working:
                self._child = _Child(self._sources)
        faults = {name: f"it ended its process or did not return within {HANG_S:.0f} s"}
        if self._working and not set(self._read_names()).issuperset(self._working) and not self._is_stopped:
            faults |= dict.fromkeys(self._working, "it did not load a second time")
            self._working = []
        return {check: ["broke", f"{fault}, and was not run again"] for check, fault in faults.items()}

    def stop(self) -> None:
        """From now on, every reply counts as missed."""
        with self._replacing_child:
            self._is_stopped = True
            self._child.kill()

    def close(self) -> None:
        self.stop()
        with self._in_use:
            self._child.close()
