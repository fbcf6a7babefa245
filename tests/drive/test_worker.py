"""Races between a worker and the network, or its supervisor."""

import asyncio
import json
import time

import uvloop
from drive.servers import CHAT, group_of, in_process

from loadchaos.campaigns.worker import HOOKS
from loadchaos.data.address import parse_address
from loadchaos.data.baseline import Baseline
from loadchaos.data.exchange import Row
from loadchaos.data.histogram import percentile_s
from loadchaos.data.op import Op
from loadchaos.data.profile import Chaos, Load, Workload
from loadchaos.data.tally import Tally
from loadchaos.drive import messages
from loadchaos.drive.load import Sender
from loadchaos.drive.worker import Worker
from loadchaos.traffic.recipe import Recipe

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


class Output:
    """The pipe to the supervisor."""

    def __init__(self):
        self.reports, self.unread_bytes = asyncio.Queue(), 0

    def write(self, line):
        self.reports.put_nowait(json.loads(line))

    def get_write_buffer_size(self):
        return self.unread_bytes

    async def report_that(self, fits):
        while not fits(report := await self.reports.get()):
            continue
        return report


def worker_for(server):
    tasks = type("Tasks", (), {"create_task": lambda self, work: asyncio.ensure_future(work)})()
    setup = messages.Setup(messages.Endpoint(parse_address(server.url)), time.monotonic())
    return Worker(setup, output := Output(), tasks, HOOKS), output


def test_a_worker_starts_no_request_while_its_reports_pile_up(serve):
    server = serve()

    def has_sent(batch):
        return any(event["type"] == "Sent" for event in batch.get("events", []))

    async def main():
        worker, output = worker_for(server)
        recipe = Recipe(1, 1, workloads=[Workload("chat")], load=Load(concurrency=1, duration=60), chaos=Chaos(0))
        worker.obey(messages.Begin(recipe, 1, 0, 1, 0, False))
        await output.report_that(has_sent)
        output.unread_bytes = 1 << 30
        await output.report_that(lambda batch: batch.get("held_s") and not worker._open_requests.groups)
        await output.report_that(lambda batch: output.reports.empty())
        await output.reports.get()  # This one may tell of the last request before the hold.
        worker.obey(messages.Steer("resume"))
        assert not any([has_sent(await output.reports.get()) for _ in range(3)])
        output.unread_bytes = 0
        await output.report_that(has_sent)
        worker.obey(messages.Steer("stop"))
        await output.report_that(lambda batch: batch.get("done"))
        await worker._open_requests.client.session.close()

    uvloop.run(asyncio.wait_for(main(), 60))


def test_a_closed_loop_ends_on_time_when_replies_come_faster_than_it_can_send(serve, monkeypatch):
    sent = []

    async def work(open_requests):
        async def answer_at_once(sender, job, planned):
            sent.append(job)
            open_requests.meter.origin -= 1  # Each request takes a second of the load's time.
            return []

        monkeypatch.setattr(Sender, "_run", answer_at_once)
        recipe = Recipe(1, 1, workloads=[Workload("chat")], load=Load(concurrency=64, duration=100, requests=1000))
        await Sender(messages.Begin(recipe, 1, 0, 1, 0, False), open_requests).run()

    in_process(serve().url, work)
    assert 0 < len(sent) < 110


def test_a_probe_that_is_aborted_straight_away_is_not_sent(serve):
    server = serve()

    async def main():
        worker, output = worker_for(server)
        worker.obey(messages.Send(1, 0, [Op(CHAT, name="a")], Baseline()))
        worker.obey(messages.Abort(["0.p1.a"]))
        report = await output.report_that(lambda report: report["type"] == "Answer")
        await worker._open_requests.client.session.close()
        return report

    assert (uvloop.run(main())["exchanges"][0]["ending"], server.requests) == ("left", [])


def test_the_time_for_a_token_is_that_of_one_choice():
    (tally := Tally()).count(Row("k", 1, "w", 0, 0, first=1, end=2, outcome="completed", tokens=202), choices=2)
    assert round(percentile_s(tally.tpot, 50), 3) == 0.01
