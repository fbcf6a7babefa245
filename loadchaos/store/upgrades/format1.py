"""From format 1 to format 2.

Format 1 has no history. Its run therefore has no `judged_by`, which is how today's data says that it cannot be judged
again.
"""

from loadchaos.data.units import Json


def upgrade_document(kind: str, document: Json) -> None:
    if kind == "run":
        _upgrade_run(document)
    elif kind == "finding":
        _upgrade_finding(document)


def _upgrade_run(run: Json) -> None:
    """Format 1 told its coverage in free sentences, which name no check and need not have a count."""
    tested = [{"text": text, "was_tested": True} for text in run.get("tested", [])]
    untested = [{"text": text, "was_tested": False} for text in run.get("untested", [])]
    run["uncounted"] = tested + untested


def _upgrade_finding(finding: Json) -> None:
    # A crash got this title exactly when its cause came from the log.
    finding["cause_is_logged"] = finding["title"].startswith("The server crashed")
    for request in finding.get("traffic", []):
        _upgrade_op(request["op"])
    for example in finding.get("examples", []):
        _upgrade_op(example["exchange"]["op"])


def _upgrade_op(op: Json) -> None:
    """That a request might be refused was told by the ingredients in its tags."""
    tags = op.get("tags", [])
    if "same-id" in tags:
        op.setdefault("expect", {})["may_refuse"] = "any"
    elif "context-edge" in tags:
        op.setdefault("expect", {}).setdefault("may_refuse", "too-long")
