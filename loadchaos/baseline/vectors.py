"""Which vector does each known text get alone, and how far does a batch move it?"""

from msgspec.structs import replace

from loadchaos import apis
from loadchaos.apis.request import Request, user
from loadchaos.baseline.learner import Learner
from loadchaos.data.events import Probed
from loadchaos.data.exchange import Exchange
from loadchaos.data.op import Op
from loadchaos.data.vectors import Solo, SoloVectors, Vector, distance, key_of
from loadchaos.judge.tolerances import LEAST_TOLERANCE, UNIT_SLACK
from loadchaos.traffic import embeddings
from loadchaos.traffic.fit import own_inputs

_WITHIN_S, _LEAST_TEXTS = 15.0, 4
"""A slow server is sent only the texts that it embeds in this time, and at least so many."""
_REPEATED, _BATCH = 3, 6
_NOISE_TIMES, _MOST_NOISE = 3, 0.15
"""A batch under load may move a vector this many times as far as one did here. Further than that is not noise."""


def _op(texts: list[str], encoding: bool = False) -> Op:
    request = Request(turns=[*map(user, texts)], encoding="base64" if encoding else None)
    return apis.encode(request, apis.EMBEDDING)


def _only_vector(exchange: Exchange) -> Vector | None:
    vectors = exchange.reply.vectors
    return vectors[0] if exchange.row.outcome == "completed" and len(vectors) == 1 and vectors[0].norm else None


async def learn_solo_vectors(learner: Learner) -> None:
    history, profile = learner.history, learner.target.profile
    texts = list(dict.fromkeys([*own_inputs(profile), *embeddings.within(profile.hunt.max_prompt_tokens)]))
    deadline, solos, asked = history.now() + _WITHIN_S, dict[str, Solo](), list[Exchange]()
    for text in texts:
        if len(solos) >= _LEAST_TEXTS and history.now() > deadline:
            break
        exchange = await learner.ask(_op([text]))
        if vector := _only_vector(exchange):
            solos[text] = Solo(vector, exchange.row.prompt_tokens)
            asked.append(exchange)
    if not solos:
        return
    size, known = next(iter(solos.values())).vector.size, list(solos)
    is_unit = all(abs((solo.vector.norm or 0) - 1) <= UNIT_SLACK for solo in solos.values())
    packed = await learner.ask(_op(known[:1], encoding=True))
    found = SoloVectors(size, is_unit, takes_base64=not (packed.reply.error and packed.row.status < 500))
    tried = [packed] if found.takes_base64 else []
    repeats = [await learner.ask(_op([text])) for text in known[:_REPEATED]]
    # A mock, or a model with dropout, gives another vector each time, and then nothing can be compared.
    if any(moved <= _MOST_NOISE for moved in _distances(repeats, solos)):
        batches = await learner.ask_together([_op(known[at : at + _BATCH]) for at in range(0, len(known), _BATCH)])
        noise = max(moved for moved in _distances(repeats + batches, solos) if moved <= _MOST_NOISE)
        found = replace(
            found,
            by_text={key_of(text): solo for text, solo in solos.items()},
            tolerance=max(LEAST_TOLERANCE, _NOISE_TIMES * noise),
            adds_tokens=all(_adds_up(exchange, solos) for exchange in repeats + batches),
        )
        tried += repeats + batches
    learner.learn(vectors=found)
    if learner.baseline.api == apis.EMBEDDING:
        _learn_pace(learner, asked)
    for exchange in tried:
        history.append(Probed(history.now(), exchange))
    if any(exchange.row.outcome != "completed" for exchange in tried):
        await learner.target.confirm_alive()
    if not history.view.objects_to(repeats[0]):
        learner.add_canary(_op(known[:1]))


def _distances(exchanges: list[Exchange], solos: dict[str, Solo]) -> list[float]:
    return [
        distance(vector, solos[text].vector)
        for exchange in exchanges
        for index, text in enumerate(apis.texts_of(exchange.op))
        for vector in exchange.reply.vectors
        if vector.index == index and vector.norm
    ]


def _adds_up(exchange: Exchange, solos: dict[str, Solo]) -> bool:
    return 0 < exchange.row.prompt_tokens == sum(solos[text].tokens for text in apis.texts_of(exchange.op))


def _learn_pace(learner: Learner, asked: list[Exchange]) -> None:
    """With no generation to time, the quickest and the longest text give the server's speed."""

    def took_s(exchange: Exchange) -> float:
        return max(1e-3, (exchange.row.end or 0) - exchange.row.sent)

    quickest_s = min(map(took_s, asked))
    longest = max(asked, key=lambda exchange: apis.prompt_tokens(exchange.op))
    tokens = longest.row.prompt_tokens or apis.prompt_tokens(longest.op)
    learner.learn(ttft_s=quickest_s, gap_s=quickest_s / 32, prefill_s=took_s(longest) / tokens)
