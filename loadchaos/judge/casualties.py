"""Failures wait here until it is known whether the server lived through them.

If it serves a later request, each is a fault of its own, and a log entry that came with one is its evidence. If the
server turns out to have died, they are the casualties of that one outage.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from itertools import islice

from loadchaos.data.finding import Finding, Key
from loadchaos.judge.causes import GATEWAY_TIMEOUT
from loadchaos.judge.check import Occurrence
from loadchaos.judge.ledger import Ledger
from loadchaos.judge.view import MOST_FAILURES

SAME_EVENT_S = 2.0
"""A log entry this close to a failed request is taken to describe it. Servers flush their logs late."""
_MOST_NEARBY_ERRORS = 16
_ONSET_SLACK_S = 0.5
"""The start of an outage is known only to within this."""


class HeldFailures:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.held: list[Occurrence] = []
        self.keys: set[Key] = set()
        self.excused: Counter[str] = Counter()
        self._described: dict[str, Key] = {}
        """For the cause of a log entry, the failure that it came with."""
        self._latest_errors: dict[str, Occurrence] = {}
        """The latest log entry of each cause that has been filed in the last moments."""

    def hold(self, failure: Occurrence) -> None:
        if len(self.held) < MOST_FAILURES:
            self.held.append(failure)
            self.keys.add(failure.key)
        else:
            self._ledger.file(failure)

    def release(self, before: float) -> None:
        """File the failures from before a moment that the server is known to have outlived."""
        due = [failure for failure in self.held if failure.at < before]
        if not due:
            return
        log_entries = [failure for failure in due if failure.symptom.code == "server-log"]
        self._match_with_requests(log_entries)
        self._note_nearby_errors(due)
        self.held = [failure for failure in self.held if failure.at >= before]
        self.keys = {failure.key for failure in self.held}
        for failure in due:
            if failure.symptom.code != "server-log":
                self._ledger.file(failure)
        for log_entry in log_entries:
            self._file_log_entry(log_entry)

    def file_outage(self, outage: Occurrence) -> Finding:
        """File an outage, with every failure since its start as a casualty."""
        self.release(before=outage.at - _ONSET_SLACK_S)
        casualties = self.take_all()
        self.excused["crash-casualty"] += len(casualties)
        return self._ledger.file_outage(outage, casualties)

    def take_all(self) -> list[Occurrence]:
        held, self.held, self.keys = self.held, [], set()
        return held

    def _match_with_requests(self, log_entries: list[Occurrence]) -> None:
        if not log_entries:
            return
        failures = [failure for failure in self.held if _may_be_logged(failure)]
        for log_entry in log_entries:
            for failure in failures:
                if abs(failure.at - log_entry.at) < SAME_EVENT_S:
                    failure.log = failure.log or log_entry.log
                    self._described[log_entry.symptom.cause] = failure.key
                    break

    def _note_nearby_errors(self, due: list[Occurrence]) -> None:
        """Tell each failure all the errors that were logged near it. A log does not say which request each was for."""
        errors: defaultdict[str, list[Occurrence]] = defaultdict(list)
        for error in sorted([*self._latest_errors.values(), *filter(_is_logged_error, self.held)], key=_moment):
            errors[error.symptom.cause].append(error)
        for failure in filter(_may_be_logged, due) if errors else ():
            failure.logged = {}
            for cause, entries in islice(errors.items(), _MOST_NEARBY_ERRORS):
                first = bisect_right(entries, failure.at - SAME_EVENT_S, key=_moment)
                if first < len(entries) and entries[first].at < failure.at + SAME_EVENT_S:
                    failure.logged[cause] = entries[first].log
        since = max(map(_moment, due)) - SAME_EVENT_S
        filed = [*self._latest_errors.values(), *filter(_is_logged_error, due)]
        self._latest_errors = {error.symptom.cause: error for error in filed if error.at > since}

    def _file_log_entry(self, log_entry: Occurrence) -> None:
        """An entry that once described a failure also comes for a request whose client had left before it failed."""
        described = self._described.get(log_entry.symptom.cause)
        if described is None or self._ledger.entry_of(described) is None:
            self._ledger.file(log_entry)
            return
        self.excused["logged-with-failure"] += 1
        if log_entry.symptom.confidence == "certain":
            self._ledger.note_logged(described, log_entry.symptom.cause)


def _moment(occurrence: Occurrence) -> float:
    return occurrence.at


def _is_logged_error(occurrence: Occurrence) -> bool:
    return occurrence.symptom.code == "server-log" and occurrence.symptom.confidence == "certain"


def _may_be_logged(failure: Occurrence) -> bool:
    """A gateway's own timer leaves nothing in the engine's log."""
    symptom = failure.symptom
    return symptom.code != "server-log" and symptom.confidence == "certain" and symptom.cause != GATEWAY_TIMEOUT
