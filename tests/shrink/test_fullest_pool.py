"""The standalone script reads the KV cache as loadchaos does."""

from judge.histories import BASELINE

from loadchaos.data.finding import Finding
from loadchaos.shrink import standalone
from loadchaos.shrink.assertion import assertion_of
from loadchaos.target.metrics import read_metrics

PAGE = "sglang:full_token_usage 0.1\nsglang:swa_token_usage 0.2\nsglang:mamba_usage 0.5\n"


def test_it_takes_the_fullest_pool(monkeypatch):
    leak = Finding("F1", "leak", "kv", "error", "", "", "", 1, 1)
    monkeypatch.setattr(standalone, "CASE", {"assertion": assertion_of(leak, [], BASELINE, 1)}, raising=False)
    assert standalone.gauge_on(PAGE) == read_metrics(PAGE).kv == 0.5
