"""Which baseline a run starts with: that of a gateway, or that of a server with a model."""

from math import inf

from loadchaos.baseline import learn
from loadchaos.checks import budget
from loadchaos.checks.cache.cache_trials import learn_cache
from loadchaos.drive.pool.pool import WorkerPool
from loadchaos.gateway import baseline as gateway
from loadchaos.judge.history import History
from loadchaos.target.target import Target


async def learn_server(target: Target, history: History, pool: WorkerPool, *, may_put_off: bool = False) -> list[str]:
    """Returns the features that are left to be tried beside the load, where `may_put_off` allows that."""
    if target.profile.upstream.port:
        await gateway.learn(target, history, pool)
        return []
    put_off_after_s = None
    if may_put_off:
        put_off_after_s = max(budget.LEAST_S, budget.BASELINE_SHARE * (target.profile.load.duration or inf))
    return await learn.learn(target, history, pool, last_step=learn_cache, put_off_after_s=put_off_after_s)
