"""Judging a stored run again, with today's checks and perhaps other thresholds. It needs no server."""

import shutil
from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
from msgspec.structs import replace
from ruamel.yaml import YAML

from loadchaos.check.judge import Judge
from loadchaos.check.reply.verdict import judge as judge_reply
from loadchaos.data import events
from loadchaos.data.errors import LoadchaosError, UsageError
from loadchaos.data.exchange import Exchange, Row
from loadchaos.data.finding import Finding
from loadchaos.data.profile import Profile
from loadchaos.data.record import Record, Window
from loadchaos.data.redact import Redactor
from loadchaos.own_checks.process import CheckProcess, is_checkable
from loadchaos.profile.load import load_profile
from loadchaos.store.database import FILE_NAME, Database, read_history, read_record
from loadchaos.store.folder import LOG_NAME, OLD_SIDE, is_live, new_folder, write_profile

_SETTABLE = ("slo", "findings", "require", "checks")
"""Every other key shapes what was sent or waited for, which is over."""
_RECENT_EXCHANGES = 1500


@dataclass
class Rejudged:
    judge: Judge
    changed_rows: list[Row] = field(default_factory=list)
    """The requests of which today's checks think otherwise."""
    changed_windows: dict[int, Window] = field(default_factory=dict)
    not_whole: int = 0


def judge_folder(folder: Path, out: Path | None, sets: Sequence[str], *, allow_commands: bool = False) -> Path:
    """Write a new run folder with the new verdict, and return it. The old one is only read."""
    if folder.is_dir() and is_live(folder):
        raise UsageError(f"{folder} is still being written; judge it when its run has ended")
    if not (folder / FILE_NAME).is_file():
        raise UsageError(f"{folder} is not a run folder: it has no {FILE_NAME}")
    if wrong := [each for each in sets if each.partition("=")[0].strip().split(".")[0] not in _SETTABLE]:
        key = wrong[0].partition("=")[0]
        raise UsageError(f"--set {key}: a stored run can be judged with other {', '.join(_SETTABLE)}, and nothing else")
    with _private_copy(folder) as copy:
        record, rejudged = read_record(copy), None
        errors = _errors(record)
        if profile := record.run.judged_by:
            record.run.judged_by, record.run.profile_yaml = _with_sets(profile, record.run.profile_yaml, sets)
            # A run folder may come from a stranger, so its code runs only when asked for. What is typed with --set is.
            sources, may_run = record.run.judged_by.checks, allow_commands or any(s.startswith("checks") for s in sets)
            history = _with_own_checks(read_history(copy), sources) if may_run else read_history(copy)
            rejudged = judge_again(record.run.judged_by, history, record.findings)
            _enter(rejudged, record)
            if sources and not may_run:
                record.run.not_judged_again.append("Your checks' results are kept; --allow-commands runs them again.")
        else:
            unapplied = ", and --set was not applied" if sets else ""
            record.run.not_judged_again = [
                f"A format 1 run has no history, so its stored findings are kept{unapplied}."
            ]
        if upgrade := record.run.against:
            upgrade.doubts, record.run.regressions = None, []  # Writing the reports compares the two sides anew.
        _carry_regressions(record, errors)
        with closing(Database(copy, Redactor({}), create=False)) as database:
            database.put(0, record.run)
            if rejudged:
                database.replace_findings(record.findings)
                database.update_rows(rejudged.changed_rows)
                for number, window in rejudged.changed_windows.items():
                    database.put(number, window)
            database.commit()
        out = new_folder(out, f"{record.run.profile_name}-judged", with_log=(folder / LOG_NAME).exists())
        write_profile(out, record.run.profile_yaml)
        _copy(copy, out, FILE_NAME)
        _copy(folder, out, LOG_NAME)
    if upgrade and (folder / OLD_SIDE).is_dir():
        judge_folder(folder / OLD_SIDE, out / OLD_SIDE, sets, allow_commands=allow_commands)
    return out


def _with_own_checks(history: Iterator[events.Event], sources: list[str]) -> Iterator[events.Event]:
    """The history, with new results of the team's checks in place of the stored ones."""
    if not sources:
        yield from (event for event in history if not isinstance(event, events.OwnChecksRan))
        return
    with closing(CheckProcess(sources)) as process:
        yield process.run([], 0)
        ops, checked_again = {}, set[str]()
        for event in history:
            if isinstance(event, events.OwnChecksRan):
                # The first verdict stands on a reply that the record lacks.
                standing = [each for each in event.failures if each.exchange.row.key not in checked_again]
                yield events.OwnChecksRan(event.at, Counter(each.check for each in standing), failures=standing)
                continue
            yield event
            if isinstance(event, events.Sent):
                ops[event.row.key] = event.op if event.whole else None
            elif isinstance(event, events.Ended) and (op := ops.pop(event.row.key)) and event.response:
                checked_again.add(event.row.key)
                exchanges = [event.response.exchange(op, event.row)]
                yield process.run(list(filter(is_checkable, exchanges)), event.at)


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
    with TemporaryDirectory() as scratch:
        _copy(folder, Path(scratch), FILE_NAME, f"{FILE_NAME}-wal")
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
            raise LoadchaosError(f"cannot copy {source / name} to {to}: {error.strerror}") from error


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
    keys = [key for key in _SETTABLE if key != "checks" or any(each.startswith(key) for each in sets)]
    for key in keys:
        stored.pop(key, None)
        stored.update({key: changed[key]} if key in changed else {})
    yaml.dump(stored, text)
    safe = loaded.redactor.data(loaded.profile)
    return replace(profile, **{key: getattr(safe, key) for key in keys}), text.getvalue()


def judge_again(profile: Profile, history: Iterator[events.Event], stored: Sequence[Finding] = ()) -> Rejudged:
    """`stored` findings supply the evidence that was kept after `record.exchanges` was spent."""
    result = Rejudged(judge := Judge(profile))
    examples = {each.exchange.row.key: each.exchange for finding in stored for each in finding.examples}
    ops = {each.row.key: each.op for finding in stored for each in finding.traffic}
    ops |= {key: exchange.op for key, exchange in examples.items()}
    recent: OrderedDict[str, Exchange] = OrderedDict()
    changes: Counter[tuple[str, str]] = Counter()
    windows = 0
    for event in history:
        match event:
            case events.Sent(whole=False):
                # An op without its prompt is marked by its missing name, so that no finding offers to replay it.
                event.op = ops.get(event.row.key) or replace(event.op, name="")
            case events.Ended(row=row) if event.response:
                before = replace(row)
                _check_reply(event, event.response.exchange(judge.state.traffic.open[row.key].op, row), judge, recent)
                if row != before:
                    result.changed_rows.append(row)
                    changes[row.workload, "judged"] += row.judged - before.judged
                    changes[row.workload, "flagged"] += row.flagged - before.flagged
            case events.Ended(row=row) if not row.probe:
                result.not_whole += 1
                event.response = events.Response.of(examples[row.key], raw=True) if row.key in examples else None
            case events.Measured(window=window):
                for (workload, name), change in changes.items():
                    setattr(tally := window.tallies[workload], name, getattr(tally, name) + change)
                    result.changed_windows[windows] = window
                changes.clear()
                windows += 1
        judge.take(event)
    return result


def _check_reply(ended: events.Ended, exchange: Exchange, judge: Judge, recent: OrderedDict[str, Exchange]) -> None:
    op, row = exchange.op, exchange.row
    twin = recent.get(row.key.removesuffix(op.name) + op.compared_with) if op.compared_with else None
    judgement = judge_reply(exchange, judge.state.baseline, twin)
    ended.symptoms, ended.checked = tuple(judgement.symptoms), judgement.checked
    ended.twin = twin if op.expect.same else None
    row.judged, row.flagged = judgement.judged, bool(judgement.symptoms)
    recent[row.key] = exchange
    if len(recent) > _RECENT_EXCHANGES:
        recent.popitem(last=False)


def _enter(rejudged: Rejudged, record: Record) -> None:
    judge, run = rejudged.judge, record.run
    shrunk = {(finding.code, finding.cause): finding.reproduction for finding in record.findings}
    record.findings = judge.findings()
    for finding in record.findings:
        finding.reproduction = shrunk.get((finding.code, finding.cause))
        finding.traffic = [request for request in finding.traffic if request.op.name]
    judge.enter_in(run)
    run.not_judged_again = [
        f"{case.finding.id} stays a warning: only a live server can tell whether it also happens with no other load."
        for case in judge.controls.waiting()
        if not case.controlled_at
    ]
    if rejudged.not_whole:
        run.not_judged_again.append(
            f"{rejudged.not_whole:,} replies are not in the record (see record.exchanges), "
            "so the first run's verdict on each of them stands."
        )
