"""Real simulator processes for the HTTP tests, and an engine stepped by hand for the rest."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any

import anthropic
import openai
import pytest

from loadchaos.sim.api import build_engine
from loadchaos.sim.jobs import Job
from loadchaos.sim.replies import Reply
from loadchaos.sim.request import parse
from loadchaos.sim.settings import Settings


class Sim:
    def __init__(self, *arguments: str) -> None:
        command = [sys.executable, "-m", "loadchaos.sim", *arguments]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        assert self.process.stdout
        self.log = self.process.stdout
        self.url = self.log.readline().removeprefix("listening on ").strip()
        self.port = int(self.url.rpartition(":")[2])
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="key", max_retries=0, timeout=30)
        self.anthropic = anthropic.Anthropic(base_url=self.url, api_key="key", max_retries=0, timeout=30)

    def chat(self, prompt: str = "Tell me a story.", **options: Any) -> Any:
        return self.client.chat.completions.create(
            model="sim", messages=[{"role": "user", "content": prompt}], **options
        )

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        self.log.close()
        self.client.close()
        self.anthropic.close()


class Bench:
    """An engine with no clock and no sockets, so that the order of events is exact."""

    def __init__(self, *faults: str, variants: tuple[str, ...] = (), **settings: Any) -> None:
        self.engine = build_engine(Settings(faults=faults, variants=variants, **settings))

    def send(self, prompt: str = "Tell me a story.", **body: Any) -> Job:
        body = {"messages": [{"role": "user", "content": prompt}]} | body
        return self.engine.submit(parse(body, True, self.engine.traits, self.engine.settings.context))

    def step(self, times: int = 1) -> None:
        for _ in range(times):
            self.engine.step(self.engine.plan()[0])

    def finish(self, job: Job) -> Any:
        while not job.over:
            self.step()
        self.engine.close(job)
        return job.error or job.cut or Reply(job, self.engine.traits).whole()


@pytest.fixture(scope="module")
def sim() -> Iterator[Sim]:
    healthy = Sim("--step-ms", "0")
    yield healthy
    healthy.stop()


@pytest.fixture
def launch() -> Iterator[Callable[..., Sim]]:
    started: list[Sim] = []

    def start(*arguments: str) -> Sim:
        started.append(Sim(*arguments))
        return started[-1]

    yield start
    for each in started:
        each.stop()


@pytest.fixture
def bench() -> type[Bench]:
    return Bench
