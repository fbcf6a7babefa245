from random import Random

import pytest
from apis import fuzz, streams
from apis.replies import read


@pytest.mark.parametrize("seed", range(4))
def test_any_bytes_give_one_reply_however_they_are_split(seed):
    for number in range(150):
        rng = Random(f"{seed} {number}")
        fuzz.check(*fuzz.mutated(rng), rng)


@pytest.mark.parametrize(("api", "at"), [("messages", 4), ("messages", 5), ("responses", 3), ("responses", 8)])
def test_a_stream_that_never_ends_is_given_up(api, at):
    events = streams.wire(getattr(streams, api)())

    def endless():
        yield from events[:at]
        yield from (events[at] for _ in range(100_000))

    assert read(endless(), streams.OPS[api]).ending == "flood"
