"""A sampled reply may end before the place of the fault. The standalone script then tries again."""

import asyncio
from unittest.mock import AsyncMock

import pytest

from loadchaos.shrink import standalone

SHORT = "", standalone.TOO_SHORT


def reproduce(monkeypatch, *attempts):
    monkeypatch.setattr(standalone, "CASE", {"assertion": {"replies": {}}, "repeat": 1, "needed": 1}, raising=False)
    monkeypatch.setattr(standalone, "check_start", AsyncMock())
    monkeypatch.setattr(standalone, "attempt", AsyncMock(side_effect=attempts))
    return asyncio.run(standalone.reproduce())


@pytest.mark.parametrize("seen", ["the fault", ""])
def test_the_first_attempt_that_gets_far_enough_decides(monkeypatch, seen):
    assert reproduce(monkeypatch, SHORT, SHORT, (seen, "")) == seen


def test_it_gives_up_when_none_does(monkeypatch):
    with pytest.raises(standalone.CannotTellError, match="far enough"):
        reproduce(monkeypatch, *[SHORT] * (1 + standalone.SPARE_ATTEMPTS))
