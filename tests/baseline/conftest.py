import pytest
from drive.servers import run, serve

from loadchaos.store.database import read_record

__all__ = ["serve"]


@pytest.fixture
def learn(serve, tmp_path):
    def learn(answer, **keys):
        server = serve(gate=lambda request: request.method == "POST" and answer(request))
        summary = run(server.url, tmp_path, **{"probes": True, "load": {"requests": 4, "concurrency": 4}} | keys)
        return summary, read_record(tmp_path).run.baseline, server

    return learn
