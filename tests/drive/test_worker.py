"""Races between a worker and the network, or its supervisor."""

import asyncio
import json
import time

import uvloop
from drive.servers import CHAT, group_of, in_process

from loadchaos.data.address import parse_address
from loadchaos.data.baseline import Baseline
from loadchaos.data.exchange import Row
from loadchaos.data.histogram import percentile_s
from loadchaos.data.op import Op
from loadchaos.data.tally import Tally
from loadchaos.drive import messages
from loadchaos.drive.worker import Worker

ROUND_TRIP_S = 0.4


def test_a_socket_closed_while_idle_is_no_failure_across_a_slow_network(serve):
    def load(request):
        """The close crosses the second request on its way, so the client learns of it a round trip later."""
        time.sleep(ROUND_TRIP_S)
        request.reply(request.healthy_body(), headers={"Connection": "keep-alive"})
        if request.rfile.readline():
            time.sleep(ROUND_TRIP_S)

    async def work(open_requests):
        return [(await group_of(open_requests, Op(CHAT)).run())[0].row.outcome for _ in range(2)]

    assert in_process(serve(load).url, work) == ["completed", "completed"]


def test_a_probe_that_is_aborted_straight_away_is_not_sent(serve):
    server = serve()

    async def main():
        reports = asyncio.Queue()
        output = type("Output", (), {"write": lambda self, line: reports.put_nowait(json.loads(line))})()
        tasks = type("Tasks", (), {"create_task": lambda self, work: asyncio.ensure_future(work)})()
        worker = Worker(messages.Setup(messages.Endpoint(parse_address(server.url)), time.monotonic()), output, tasks)
        worker.obey(messages.Send(1, 0, [Op(CHAT, name="a")], Baseline()))
        worker.obey(messages.Abort(["0.p1.a"]))
        while (report := await reports.get())["type"] != "Answer":
            continue
        await worker._open_requests.client.session.close()
        return report

    assert (uvloop.run(main())["exchanges"][0]["ending"], server.requests) == ("left", [])


def test_the_time_for_a_token_is_that_of_one_choice():
    (tally := Tally()).count(Row("k", 1, "w", 0, 0, first=1, end=2, outcome="completed", tokens=202), choices=2)
    assert round(percentile_s(tally.tpot, 50), 3) == 0.01
