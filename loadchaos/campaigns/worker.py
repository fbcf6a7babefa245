"""The program that each worker process runs: drive/'s worker, given the planner, the reply checks and the upstream."""

from loadchaos.campaigns.exchanges import judge_reply, plan_group
from loadchaos.drive import messages, worker
from loadchaos.drive.group import Hooks, Upstream
from loadchaos.drive.meter import Meter


def _make_upstream(settings: messages.Serve, meter: Meter) -> Upstream:
    from loadchaos.gateway import upstream  # Only a gateway's test pays for aiohttp's server.

    return upstream.Upstream(settings, meter)


HOOKS = Hooks(plan_group, judge_reply, _make_upstream)

if __name__ == "__main__":
    worker.main(HOOKS)
