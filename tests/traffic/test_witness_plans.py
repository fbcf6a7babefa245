"""How witnesses are planned for a model that thinks, and for a cache with coarse steps."""

from random import Random

import pytest

from loadchaos import apis
from loadchaos.data.baseline import Baseline, PrefixCache
from loadchaos.data.profile import Hunt
from loadchaos.traffic.witnesses import FAMILIES, THINKING_SWITCHES, Family, Options, Thinking

BASELINE = Baseline(context=32_000, block_tokens=16, prefill_s=0.0001)


def planned(options, baseline=BASELINE, **how):
    families = (Family(number, Random(number), baseline, Hunt()) for number in range(FAMILIES))
    return [family.member(index, options, **how) for family in families for index in range(Family.MEMBERS)]


@pytest.mark.parametrize(
    ("thinking", "usual", "others"),
    [
        (Thinking(THINKING_SWITCHES[0], tokens=300, room=900), "off", {"whole", "cut"}),
        (Thinking(THINKING_SWITCHES[0], tokens=300), "off", {"cut"}),
        (Thinking(tokens=300, room=900), "cut", {"whole"}),
        (Thinking(tokens=300), "cut", set()),
        (Thinking(tokens=40, room=128), "whole", set()),
        (Thinking(tokens=300, room=900, is_shown=False, has_logprobs=False), "whole", set()),
    ],
)
def test_some_witnesses_reach_the_answer_and_some_think(thinking, usual, others):
    options = Options(thinking=thinking)
    assert (options.usual_reasoning, options.other_reasoning.keys()) == (usual, others)
    for witness in planned(options):
        assert ("chat_template_kwargs" in witness.op.body) == (usual == "off")
        assert (apis.promises_of(witness.op).max_tokens > 128) == witness.op.all_logprobs == (usual == "whole")


def test_where_streams_lack_logprobs_no_witness_is_streamed():
    witnesses = planned(Options(streams_logprobs=False, thinking=Thinking(tokens=300)))
    assert not any(apis.promises_of(each.op).streamed for each in witnesses)
    assert any(apis.promises_of(each.op).streamed for each in planned(Options(thinking=Thinking(tokens=300))))


def test_one_family_is_long_enough_to_hit_a_cache_whose_step_is_coarser_than_its_block():
    cache = PrefixCache("usage", words=4000, step=4096, misses_first=1, is_coarse=True)
    witnesses = planned(Options(), Baseline(context=32_000, block_tokens=16, prefill_s=0.0001, cache=cache))
    assert sum(len(apis.texts_of(each.op)[0].split()) > 4096 for each in witnesses) == Family.MEMBERS
