"""What a maintainer is handed: a scripted profile, a standalone script, and a bug report."""

import json
import pprint
import shlex
from math import ceil, log
from pathlib import Path
from urllib.parse import urlsplit

import msgspec
from msgspec.structs import replace

from loadchaos import __version__
from loadchaos.apis import path_of
from loadchaos.data.address import parse_address
from loadchaos.data.baseline import Baseline
from loadchaos.data.finding import Finding, Reproduction
from loadchaos.data.op import Cue, Op
from loadchaos.data.profile import Profile, Rule, Script, Target
from loadchaos.data.redact import Redactor
from loadchaos.profile.write import dump_profile
from loadchaos.report.markdown import escape, fenced
from loadchaos.report.text import line
from loadchaos.shrink.anonymize import PLACEHOLDER_URL, without_hosts

_CASE_LINE = "CASE: dict[str, Any] = {}\n"
_MARKED_CODES = ("degenerate", "markup-leak", "bad-encoding", "cross-talk")
_CLOSINGS = {"fin": "closes the connection", "rst": "resets the connection", "half-close": "half-closes"}
_MOST_REPEATS, _SHOWN_CHARS = 20, 6000


class Smallest(msgspec.Struct, frozen=True):
    """The best script so far, and how often it showed the finding."""

    steps: list[Op]
    finding: Finding
    """As the shrunk script last showed it."""
    recurred: int
    trials: int
    baseline: Baseline
    is_error: bool

    @property
    def repeat(self) -> int:
        """Enough to see it 19 times out of 20."""
        if not 0 < self.recurred < self.trials:
            return 1
        return min(_MOST_REPEATS, ceil(log(0.05) / log(1 - self.recurred / self.trials)))


def write_up(shrunk: Smallest, profile: Profile, redactor: Redactor, stem: str, *, anonymous: bool) -> Reproduction:
    target, finding = profile.target, shrunk.finding
    if anonymous:
        hosts = [urlsplit(parse_address(target.url).root).hostname or ""]
        shrunk = _without_hosts(shrunk, hosts)
        launch, finding = without_hosts(target.launch, hosts), shrunk.finding
        target = Target(PLACEHOLDER_URL, api_key_env=target.api_key_env, headers=without_hosts(target.headers, hosts))
    else:
        launch = target.launch
    regression = Profile(
        description=line(f"Reproduces {finding.code}: {finding.title}", 200),
        seed=profile.seed,
        target=replace(target, max_restarts=0),
        scripts=[Script(shrunk.steps, finding.code, shrunk.repeat)],
        patience=profile.patience,
        # Its control needed the whole load, which this script does not have.
        findings=[Rule(finding.code, severity="error")] if shrunk.is_error and finding.severity != "error" else [],
    )
    return Reproduction(
        requests=len(shrunk.steps),
        cancels=sum(step.leave is not None for step in shrunk.steps),
        recurred=shrunk.recurred,
        trials=shrunk.trials,
        profile=redactor.text(dump_profile(regression, redactor)),
        script=_standalone(shrunk, target, redactor),
        report=redactor.text(_bug_report(shrunk, target, launch, stem, redactor)),
    )


def _without_hosts(shrunk: Smallest, hosts: list[str]) -> Smallest:
    finding, steps = without_hosts(msgspec.to_builtins([shrunk.finding, shrunk.steps]), hosts)
    steps, finding = msgspec.convert(steps, list[Op]), msgspec.convert(finding, Finding)
    return replace(shrunk, steps=steps, finding=finding)


def _standalone(shrunk: Smallest, target: Target, redactor: Redactor) -> str:
    finding, address = shrunk.finding, parse_address(target.url)
    mark = finding.examples[0].symptom.mark[:24] if finding.examples and finding.code in _MARKED_CODES else ""
    headers = ({"Authorization": address.authorization} if address.authorization else {}) | target.headers
    longest_s = max(3 * shrunk.baseline.gap_s * (step.max_tokens or 0) for step in shrunk.steps)
    case = redactor.data(
        {
            "story": [f"{finding.code}: {finding.title}", f"Expected: {finding.promised}", f"Seen: {finding.seen}"],
            "url": address.url(""),
            "model": shrunk.baseline.model,
            "steps": json.loads(msgspec.json.encode(shrunk.steps)),
            "repeat": shrunk.repeat,
            "headers": headers,
            "key_variable": target.api_key_env,
            "insecure": target.insecure,
            "mark": mark,
            "silence_s": round(30 + longest_s),
            "code": finding.code,
        }
    )
    case["variables"] = [name for name in redactor.variables if f"${{{name}}}" in str(case)]
    # repr() is the one quoting that no text can break out of.
    literal = pprint.pformat(case, width=116, sort_dicts=False)
    template = Path(__file__).with_name("standalone.py").read_text(encoding="utf-8")
    return template.replace(_CASE_LINE, f"CASE: dict[str, Any] = {literal}\n")


def _moment(cue: Cue, own: str) -> str:
    who = escape(cue.of or own)
    event = {
        "start": "the steps begin", "upload": "half of the body is sent", "sent": f"{who} is sent",
        "headers": f"{who} gets its headers", "token": f"{who} gets chunk {cue.count}",
        "tool": f"{who} gets tool chunk {cue.count}", "end": f"{who} ends",
    }.get(cue.event)  # fmt: skip
    return f"{cue.delay:g} s after {event}" if cue.delay else f"as soon as {event}"


def _bug_report(shrunk: Smallest, target: Target, launch: str, stem: str, redactor: Redactor) -> str:
    finding, baseline, steps = shrunk.finding, shrunk.baseline, [redactor.data(step) for step in shrunk.steps]
    facts = {"Server": baseline.software or "unknown", "Model": baseline.model, **target.notes}
    parts = [f"# {escape(finding.title)}", f"Reproduced {shrunk.recurred} of {shrunk.trials} times."]
    parts.append("\n".join(f"- **{escape(name)}:** {escape(value)}" for name, value in facts.items()))
    parts += ["Launched with:", fenced(launch, "sh")] if launch else []
    parts.append("## Steps")
    for step in steps:
        when = "first" if step.start == Cue() else _moment(step.start, step.name)
        leaves = f" Its client {_CLOSINGS[step.how]} {_moment(step.leave, step.name)}." if step.leave else ""
        body = json.dumps({"model": baseline.model} | step.body, ensure_ascii=False)
        shown = body if len(body) <= _SHOWN_CHARS else f"{body[:_SHOWN_CHARS]}… (whole in the script)"
        parts += [f"**{step.name}**: POST `{path_of(step.api)}`, {when}.{leaves}", fenced(shown, "json")]
        if len(steps) == 1 and not (step.leave or step.headers) and shown == body:
            url = parse_address(target.url).url(path_of(step.api))
            command = shlex.join(["curl", "-sN", url, "-H", "Content-Type: application/json", "-d", body])
            parts += ["With curl:", fenced(command, "sh")]
    run = f"python3 {shlex.quote(stem + '.py')} {shlex.quote(parse_address(target.url).root)}"
    parts += ["The attached script does this with Python's standard library alone:", fenced(run, "sh")]
    parts += ["## Expected", escape(finding.promised), "## Seen", fenced(finding.seen)]
    if finding.examples and (exchange := finding.examples[0].exchange).raw:
        parts += [f"The response to {escape(exchange.op.name)} (HTTP {exchange.row.status}):", fenced(exchange.raw)]
    parts += ["## Server log", fenced(finding.log)] if finding.log else []
    return "\n\n".join([*parts, f"Found and shrunk by loadchaos {__version__} (finding code `{finding.code}`)."]) + "\n"
