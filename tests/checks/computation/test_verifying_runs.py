"""What a real run sends in order to verify its replies."""

import pytest
from harness import run_on

from loadchaos.apis import promises_of
from loadchaos.data import events
from loadchaos.store.database import read_history, read_record


@pytest.mark.slow
def test_a_hunt_that_excludes_logprobs_verifies_replies_without_asking_for_any(tmp_path):
    run_on(tmp_path, ["--step-ms", "1"], "hunt", "hunt.exclude=[logprobs]", "hunt.max_concurrency=6", duration="12s")
    history = list(read_history(tmp_path / "run"))
    after_baseline = next(event.at for event in history if isinstance(event, events.BaselineEnded))
    sent = [event for event in history if isinstance(event, events.Sent) and event.at > after_baseline]
    assert [each.row.key for each in sent if promises_of(each.op).logprobs or each.op.scores_from] == []
    assert read_record(tmp_path / "run").run.verified.by_method.keys() == {"resend"}
