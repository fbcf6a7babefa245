import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from loadchaos.data.credentials import looks_secret
from loadchaos.data.errors import UsageError
from loadchaos.profile.load import Loaded, load_profile


@pytest.fixture(autouse=True)
def clean_surroundings(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)
    for name in filter(looks_secret, list(os.environ)):
        monkeypatch.delenv(name)


@pytest.fixture
def load() -> Callable[..., Loaded]:
    def load_text(text: str, *sets: str, **options: Any) -> Loaded:
        Path("p.yaml").write_text(text, encoding="utf-8")
        return load_profile("p.yaml", sets, {f"load.{key}": value for key, value in options.items()}, need_url=False)

    return load_text


@pytest.fixture
def refusal(load: Callable[..., Loaded]) -> Callable[..., str]:
    def refuse(text: str, *sets: str, **options: Any) -> str:
        with pytest.raises(UsageError) as caught:
            load(text, *sets, **options)
        return str(caught.value)

    return refuse
