"""The judge of a run, with the checks that its profile calls for."""

from loadchaos.campaigns.exchanges import judge_reply
from loadchaos.checks.catalog import checks_of_a_model
from loadchaos.data.profile import Profile
from loadchaos.gateway.catalog import CHECKS_OF_A_GATEWAY
from loadchaos.judge.check import ServerCheck
from loadchaos.judge.judge import Judge


def checks_for(profile: Profile) -> list[type[ServerCheck]]:
    return CHECKS_OF_A_GATEWAY if profile.upstream.port else checks_of_a_model(profile)


def judge_for(profile: Profile) -> Judge:
    return Judge(profile, checks_for(profile), judge_reply)
