"""Who is the server, and what does it say of its own size?"""

from typing import Any

from loadchaos.apis.errors import read_refusal
from loadchaos.check.reply.envelope import KEY_STATUSES
from loadchaos.data.errors import InconclusiveError
from loadchaos.data.exchange import clip
from loadchaos.target import identity
from loadchaos.target.target import Target

_PAGE_S = 15.0


async def launch(target: Target) -> None:
    target.status.phase = "waiting for the launched server"
    if (await target.prober.get(target.address.url("/v1/models"), 2)).status:
        raise InconclusiveError(f"something already answers at {target.address.root}; stop it, or remove target.launch")
    await target.process.launch()


async def identify(target: Target) -> bool:
    """Learn the model, the software and the context length. Returns whether /v1/models lists anything."""
    settings, root = target.profile.target, target.address.root
    page = await target.prober.get(target.address.url("/v1/models"), _PAGE_S)
    if not page.status:
        raise InconclusiveError(f"cannot reach {root}: {page.trouble}. Is the server up, and the URL right?")
    if 300 <= page.status < 400:
        raise InconclusiveError(f"{root} redirects to {page.text}; redirects are not followed, so name the final URL")
    models = identity.read_models(page.text) if page.status == 200 else {}
    if not (model := settings.model or next(iter(models), "")):
        words = f"HTTP {page.status}: {clip(read_refusal(page.text.encode()).message, 200)}"
        if page.status in KEY_STATUSES:
            raise key_refused(target, words)
        if page.status < 500:
            raise InconclusiveError(f"{root}/v1/models lists no model ({words}). Check the URL's path, or give --model")
    entry: dict[str, Any] = models.get(model) or next(iter(models.values()), {})
    info = identity.read_object((await target.prober.get(target.address.url(identity.info_path(entry)), 5)).text)
    target.learn(
        model=model or "default",
        models=list(models)[:50],
        software=identity.software(entry, info),
        context=settings.context or identity.context_length(entry, info),
    )
    return bool(models)


def key_refused(target: Target, words: str) -> InconclusiveError:
    return InconclusiveError(
        f"the server refuses the key ({words}). Set {target.profile.target.api_key_env} to a valid one"
    )
