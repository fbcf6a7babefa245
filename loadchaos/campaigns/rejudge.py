"""Judging a stored run again, with today's checks and perhaps other thresholds. It needs no server."""

import re
import shutil
from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
from msgspec.structs import replace
from ruamel.yaml import YAML

from loadchaos.apis import promises_of
from loadchaos.campaigns.exchanges import judge_reply
from loadchaos.campaigns.judging import judge_for
from loadchaos.checks.own.process import CheckProcess, is_checkable, may_be_checkable
from loadchaos.data import events
from loadchaos.data.errors import UsageError, WriteError
from loadchaos.data.exchange import Exchange, Row
from loadchaos.data.finding import Finding
from loadchaos.data.profile import Profile
from loadchaos.data.record import Record, Run, TimeSlice
from loadchaos.data.redact import Redactor
from loadchaos.judge import identity
from loadchaos.judge.judge import Judge
from loadchaos.profile.load import load_profile
from loadchaos.profile.recorded import recorded_redactor
from loadchaos.store.database import (
    FILE_NAME,
    LOST_WRITE_MARK,
    Database,
    check_history,
    make_writable,
    read_history,
    read_record,
)
from loadchaos.store.folder import LOG_NAME, OLD_SIDE, is_live, new_folder, write_profile

_SETTABLE = ("slo", "findings", "require", "patience", "checks")
"""Every other key shapes what was sent, which is over."""
_RECENT_EXCHANGES = 1500
_RECORD_FILES = (FILE_NAME, f"{FILE_NAME}-wal", LOST_WRITE_MARK)


@dataclass
class Rejudged:
    judge: Judge
    changed_rows: list[Row] = field(default_factory=list)
    """The requests of which today's checks think otherwise."""
    changed_slices: dict[int, TimeSlice] = field(default_factory=dict)
    not_whole: int = 0


@dataclass
class _Judged:
    """A run that has been judged in a private copy of its record. Its log is still in the original folder."""

    run: Run
    copy: Path
    log: Path
    log_redactor: Redactor


def judge_folder(folder: Path, out: Path | None, sets: Sequence[str], *, allow_commands: bool = False) -> Path:
    """Write a new run folder with the new verdict, and return it. The old one is only read."""
    for key in map(_key_of, sets):
        if key not in _SETTABLE:
            settable = ", ".join(_SETTABLE)
            raise UsageError(f"--set {key}: a stored run can be judged with other {settable}, and nothing else")
    with ExitStack() as copies:
        new = _judge_copy(folder, copies.enter_context(_private_copy(folder)), sets, allow_commands=allow_commands)
        old = None
        if new.run.against:
            old_folder = folder / OLD_SIDE
            if not (old_folder / FILE_NAME).is_file():
                raise UsageError(
                    f"{old_folder / FILE_NAME} is missing. This run's verdict is a comparison with the old "
                    "server, whose run is in that file; copy the whole folder"
                )
            old_copy = copies.enter_context(_private_copy(old_folder))
            old = _judge_copy(old_folder, old_copy, sets, allow_commands=allow_commands)
            if old.run.seed != new.run.seed:
                raise UsageError(f"{old_folder} has another seed, so it is not the other half of this run")
        # Nothing is written until both sides have been judged, so a refusal leaves no half of a run behind.
        out = _write_out(new, out)
        if old:
            _write_out(old, out / OLD_SIDE)
    return out


def _key_of(assignment: str) -> str:
    """The profile's top-level key that a --set changes."""
    return re.split(r"[.\[=]", assignment)[0].strip()


def _judge_copy(folder: Path, copy: Path, sets: Sequence[str], *, allow_commands: bool) -> _Judged:
    check_history(copy)
    log_redactor = make_writable(copy)
    record, rejudged = read_record(copy), None
    run, errors = record.run, _errors(record)
    if run.judged_by:
        run.judged_by, run.profile_yaml = _with_sets(run.judged_by, run.profile_yaml, sets)
        redactor = recorded_redactor(run.profile_yaml, run.judged_by.checks)
        history, notes = read_history(copy), []
        # A run folder may come from a stranger, so its code runs only when asked for. What is typed with --set is.
        if "checks" in map(_key_of, sets) or (allow_commands and run.judged_by.checks):
            history = _with_own_checks(history, run.judged_by.checks)
            run.own_checks_replaced = True
        elif run.own_checks_replaced:
            history = _with_own_checks(history, [])
        elif run.judged_by.checks:
            notes.append("Your checks' results are kept; --allow-commands runs them again.")
        rejudged = judge_again(run.judged_by, history, record.findings)
        has_verified = run.verified is not None
        _enter(rejudged, record)
        if not has_verified:
            run.verified = None  # Its history holds no second computations, and a zero would read as a measurement.
        run.not_judged_again += notes
    elif sets:
        raise UsageError(f"--set cannot be applied to {copy}: the run has no history; run its profile again")
    else:
        redactor = recorded_redactor(run.profile_yaml)
        run.not_judged_again = ["The run has no history, so its stored findings are kept."]
    if run.against:
        run.against.doubts, run.regressions = None, []  # Writing the reports compares the two sides anew.
    _carry_regressions(record, errors)
    with closing(Database(copy, redactor, create=False)) as database:
        if rejudged:
            database.replace_findings(record.findings)
            database.update_rows(rejudged.changed_rows)
            for number, time_slice in rejudged.changed_slices.items():
                database.put(number, time_slice)
        database.put(0, run)
        database.commit()
    return _Judged(run, copy, folder / LOG_NAME, log_redactor)


def _write_out(judged: _Judged, out: Path | None) -> Path:
    has_log = judged.log.exists()
    out = new_folder(out, f"{judged.run.profile_name}-judged", with_log=has_log)
    write_profile(out, judged.run.profile_yaml)
    _copy(judged.copy, out, *_RECORD_FILES)
    if has_log and judged.log_redactor.placeholders:
        _copy_redacted(judged.log, out / LOG_NAME, judged.log_redactor)
    elif has_log:
        _copy(judged.log.parent, out, LOG_NAME)
    return out


def _copy_redacted(source: Path, to: Path, redactor: Redactor) -> None:
    try:
        to.write_text(redactor.text(source.read_text(encoding="utf-8", errors="replace")), encoding="utf-8")
    except OSError as error:
        with suppress(OSError):
            to.unlink()
        raise WriteError(f"cannot copy {source} to {to.parent}: {error.strerror}") from error


def _with_own_checks(history: Iterator[events.Event], sources: list[str]) -> Iterator[events.Event]:
    """The history, with new results of the team's checks in place of the stored ones."""
    if not sources:
        yield from (event for event in history if not isinstance(event, events.OwnChecksRan))
        return
    with closing(CheckProcess(sources)) as process:
        process.load()
        yield process.run([], 0)
        requests: dict[str, events.Sent] = {}
        checked_again = set[str]()
        for event in history:
            if isinstance(event, events.OwnChecksRan):
                # The first verdict stands on a reply that the record lacks.
                failures = [failure for failure in event.failures if failure.check in process.names]
                standing = [failure for failure in failures if failure.exchange.row.key not in checked_again]
                counts = Counter(failure.check for failure in standing)
                # Those replies were counted as unchecked when they ended, and are so no longer.
                missed = {name: -count for name, count in counts.items()}
                yield events.OwnChecksRan(event.at, counts, failures=standing, missed=missed)
                continue
            if isinstance(event, events.Sent):
                requests[event.row.key] = event
            # The judge fills in a response from a finding's evidence, so this is read before it gets the event.
            response = event.response if isinstance(event, events.Ended) else None
            yield event
            if isinstance(event, events.Ended):
                request = requests.pop(event.row.key)
                if request.whole and response:
                    checked_again.add(event.row.key)
                    exchange = response.exchange(request.op, event.row)
                    if is_checkable(exchange):
                        yield process.run([exchange], event.at)
                elif may_be_checkable(request.op, event.row):
                    yield events.OwnChecksRan(event.at, {}, unchecked=promises_of(request.op).choices)


def _errors(record: Record) -> set[tuple[str, str, str, int]]:
    return {(each.id, each.code, each.cause, each.count) for each in record.findings if each.severity == "error"}


def _carry_regressions(record: Record, errors_before: set[tuple[str, str, str, int]]) -> None:
    """The run that they were measured against is not at hand. No setting changes a lost feature or a figure."""
    run = record.run
    kept = [each for each in run.regressions if each.kind != "finding" or _errors(record) == errors_before]
    if kept:
        run.not_judged_again.append("The regressions against the run that --baseline named are kept as they were.")
    if kept != run.regressions:
        run.not_judged_again.append(
            "The errors have changed, so the regressions among them are left out; `loadchaos compare` finds them anew."
        )
    run.regressions = kept


@contextmanager
def _private_copy(folder: Path) -> Iterator[Path]:
    """Even a reader changes the files beside a killed run's database."""
    if folder.is_dir() and is_live(folder):
        raise UsageError(f"{folder} is still being written; judge it when its run has ended")
    if not (folder / FILE_NAME).is_file():
        raise UsageError(f"{folder} is not a run folder: it has no {FILE_NAME}")
    try:
        directory = TemporaryDirectory()
    except OSError as error:
        raise WriteError(f"cannot make a temporary folder, as when the disk is full: {error.strerror}") from error
    with directory as scratch:
        _copy(folder, Path(scratch), *_RECORD_FILES)
        try:
            yield Path(scratch)
        except UsageError as error:
            raise UsageError(str(error).replace(scratch, str(folder))) from None


def _copy(source: Path, to: Path, *names: str) -> None:
    for name in names:
        try:
            if (source / name).exists():
                shutil.copyfile(source / name, to / name)
        except OSError as error:
            with suppress(OSError):
                (to / name).unlink()
            raise WriteError(f"cannot copy {source / name} to {to}: {error.strerror}") from error


def _with_sets(profile: Profile, profile_yaml: str, sets: Sequence[str]) -> tuple[Profile, str]:
    """Only the keys that may be set are loaded, since the rest may need variables and files that are gone."""
    if not sets:
        return profile, profile_yaml
    steps = [step.workload or script.name for script in profile.scripts for step in script.steps]
    names = dict.fromkeys([*(each.name for each in profile.workloads), *steps])
    stub = {key: msgspec.to_builtins(getattr(profile, key)) for key in _SETTABLE if key != "checks"}
    loaded = load_profile(stub | {"workloads": [{"name": name} for name in names]}, sets, need_url=False)
    yaml, text = YAML(), StringIO()
    stored, changed = yaml.load(profile_yaml), yaml.load(loaded.yaml)
    keys = [key for key in _SETTABLE if key != "checks" or key in map(_key_of, sets)]
    for key in keys:
        stored.pop(key, None)
        stored.update({key: changed[key]} if key in changed else {})
    yaml.dump(stored, text)
    safe = loaded.redactor.data(loaded.profile)
    return replace(profile, **{key: getattr(safe, key) for key in keys}), text.getvalue()


def judge_again(profile: Profile, history: Iterator[events.Event], stored: Sequence[Finding] = ()) -> Rejudged:
    """`stored` findings supply the evidence that was kept after `record.exchanges` was spent."""
    result = Rejudged(judge := judge_for(profile))
    examples = {each.exchange.row.key: each.exchange for finding in stored for each in finding.examples}
    ops = {each.row.key: each.op for finding in stored for each in finding.traffic}
    ops |= {key: exchange.op for key, exchange in examples.items()}
    recent: OrderedDict[str, Exchange] = OrderedDict()
    changes: Counter[tuple[str, str]] = Counter()
    slices = 0
    for event in history:
        match event:
            case events.Sent(whole=False):
                # An op without its prompt is marked by its missing name, so that no finding offers to replay it.
                event.op = ops.get(event.row.key) or replace(event.op, name="")
            case events.Ended(row=row) if event.response:
                before = replace(row)
                _check_reply(event, event.response.exchange(judge.view.traffic.open[row.key].op, row), judge, recent)
                if row != before:
                    result.changed_rows.append(row)
                    changes[row.workload, "judged"] += row.judged - before.judged
                    changes[row.workload, "flagged"] += row.flagged - before.flagged
            case events.Ended(row=row) if not row.probe:
                result.not_whole += 1
                event.response = events.Response.of(examples[row.key], raw=True) if row.key in examples else None
            case events.Measured(time_slice=time_slice):
                for (workload, name), change in changes.items():
                    setattr(tally := time_slice.tallies[workload], name, getattr(tally, name) + change)
                    result.changed_slices[slices] = time_slice
                changes.clear()
                slices += 1
        judge.take(event)
    return result


def _check_reply(ended: events.Ended, exchange: Exchange, judge: Judge, recent: OrderedDict[str, Exchange]) -> None:
    op, row = exchange.op, exchange.row
    twin = recent.get(row.key.removesuffix(op.name) + op.compared_with) if op.compared_with else None
    judgement = judge_reply(exchange, judge.view.baseline, twin)
    ended.symptoms, ended.checked = tuple(judgement.symptoms), judgement.checked
    ended.excused, ended.bugs = judgement.excused, judgement.bugs
    ended.twin = twin if op.expect.same else None
    row.judged, row.flagged = judgement.judged, bool(judgement.symptoms)
    recent[row.key] = exchange
    if len(recent) > _RECENT_EXCHANGES:
        recent.popitem(last=False)


def _carry_over(stored: list[Finding], record: Record) -> None:
    """What was learned of a finding after the load stays with its fault, whose cause may now be worded otherwise."""
    rechecks = record.run.against.rechecks if record.run.against else []
    recheck_of = {(recheck.code, recheck.cause): recheck for recheck in rechecks}
    for was in stored:
        now = identity.counterpart(was, record.findings)
        if now is None:
            continue
        now.reproduction = now.reproduction or was.reproduction
        recheck = recheck_of.get((was.code, was.cause))
        if recheck:
            recheck.cause = now.cause


def _enter(rejudged: Rejudged, record: Record) -> None:
    judge, run = rejudged.judge, record.run
    stored, record.findings = record.findings, judge.findings()
    _carry_over(stored, record)
    for finding in record.findings:
        finding.traffic = [request for request in finding.traffic if request.op.name]
    judge.update_record(run)
    run.not_judged_again = [
        f"{entry.finding.id} stays a warning: only a live server can tell whether it also happens with no other load."
        for entry in judge.blame.controls.waiting()
        if not entry.controlled_at
    ]
    if rejudged.not_whole:
        run.not_judged_again.append(
            f"{rejudged.not_whole:,} replies are not in the record (see record.exchanges), "
            "so the first run's verdict on each of them stands."
        )
