"""The server's log, from a launched process, a file or commands: kept, and watched for symptoms."""

import os
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TextIO

import trio

from loadchaos.check.server import logs
from loadchaos.check.server.ledger import Hit
from loadchaos.data.errors import UsageError
from loadchaos.data.exchange import clip
from loadchaos.data.record import Gauges
from loadchaos.data.redact import Redactor
from loadchaos.supervise import shell
from loadchaos.supervise.recorder import Recorder
from loadchaos.target.log_reader import Entry, LogReader, read_cache_bytes, read_counts

_POLL_S, _RECONNECT_S = 0.1, 1.0
_EXCERPT_LINES, _EXCERPT_CHARS = 30, 12_000
_STATUS_PERIOD_S = 12.0


class ServerLog:
    def __init__(self, recorder: Recorder, redactor: Redactor, now: Callable[[], float], file: TextIO | None) -> None:
        self._recorder, self._redactor, self._now, self._file = recorder, redactor, now, file
        self.watching = False
        """False while the server starts or stops, when its log may say anything."""
        self.provoked = False
        """This round sends invalid requests."""
        self.entries: deque[tuple[float, Entry]] = deque(maxlen=200)
        self.counts: tuple[float, Gauges] | None = None
        self.period_s = _STATUS_PERIOD_S
        """The longest that a busy server goes without a status line."""
        self.shows_strangers = False
        self.cache_bytes = 0.0
        self.lines = 0
        self._readers: dict[str, LogReader] = {}
        self._tail: deque[str] = deque(maxlen=_EXCERPT_LINES)
        self._old: set[str] = set()

    def add(self, label: str, line: str) -> None:
        line, now = self._redactor.text(line), self._now()
        self._tail.append(clip(labelled := f"[{label}] {line}" if label else line, 400))
        self.lines += 1
        if self._file:
            with suppress(OSError):  # A full disk is reported when the record is next written.
                self._file.write(labelled + "\n")
        if counts := read_counts(line):
            if self.counts and self.counts[1].busy:
                self.period_s = min(self.period_s, max(0.5, 1.5 * (now - self.counts[0])))
            self.counts = now, counts
            # The baseline has one request open at a time, with two choices at most.
            self.shows_strangers |= self._recorder.ledger.round == 0 and self.watching and (counts.busy or 0) > 2
        self.cache_bytes = read_cache_bytes(line) or self.cache_bytes
        if (entry := self._readers.setdefault(label, LogReader()).feed(line)) is None:
            return
        if not self.watching:
            # A traceback that the server lived through before any load is not new.
            self._old |= (
                {entry.signature} if entry.kind == "traceback" and not self._recorder.run.probes.sent else set()
            )
        elif entry.signature not in self._old:
            self.entries.append((now, entry))
            # A command such as `docker logs -f` begins with its history, which is no news.
            is_history = bool(label) and self._recorder.ledger.round == 0
            if not is_history and (symptom := logs.check(entry, provoked=self.provoked)):
                self._recorder.ledger.add(Hit(symptom, now, log=clip(entry.text, _EXCERPT_CHARS)))

    def forget(self) -> None:
        """What was logged so far is no evidence for what comes next."""
        self.entries.clear()
        self._tail.clear()

    def tail(self) -> str:
        return "\n".join(self._tail)

    def account(self, since: float) -> tuple[float, Entry, str] | None:
        """What the log says of a death: when it first spoke, its most telling entry, and an excerpt."""
        said = [(at, entry) for at, entry in self.entries if at >= since]
        grave = [
            (at, e) for at, e in said if (found := logs.check(e, provoked=False)) and found.confidence == "certain"
        ]
        if not grave:
            return None
        at, first = grave[0]
        traceback = next((entry for when, entry in said if when >= at and entry.kind == "traceback"), None)
        return at, traceback or first, clip(traceback.text, _EXCERPT_CHARS) if traceback else self.tail()

    async def follow_file(self, path: str) -> None:
        """Follow from its present end, through rotation and truncation. It need not exist yet."""
        lines, skip_old = shell.Lines(partial(self.add, "")), True
        while True:
            if os.path.exists(path) and not os.path.isfile(path):
                raise UsageError(f"target.log: {path} is not a regular file; for a pipe, use target.logs with cat")
            with suppress(OSError), open(path, "rb") as file:
                if skip_old:
                    file.seek(0, os.SEEK_END)
                skip_old, replaced = False, False
                while not replaced:
                    with suppress(FileNotFoundError):
                        status = os.stat(path)
                        replaced = status.st_ino != os.fstat(file.fileno()).st_ino or status.st_size < file.tell()
                    while piece := file.read(1 << 16):
                        lines.feed(piece)
                        await trio.lowlevel.checkpoint()
                    await trio.sleep(0 if replaced else _POLL_S)
            skip_old = False
            await trio.sleep(_POLL_S)

    async def follow_command(self, label: str, command: str) -> None:
        """A command that reconnects often prints its old lines again; those are left out."""
        recent: deque[int] = deque(maxlen=20_000)
        while True:
            known = set(recent)

            def add_if_new(line: str, known: set[int] = known) -> None:
                if hash(line) not in known:
                    known.clear()
                    recent.append(hash(line))
                    self.add(label, line)

            async with shell.running(command) as process:
                await shell.Lines(add_if_new).drain(process)
            await trio.sleep(_RECONNECT_S)
