"""Whether one request's text or sampling settings reached another's reply."""

from loadchaos.checks.reply.case import NO_TEXT, Case, Checks, Result, around
from loadchaos.data.exchange import clip
from loadchaos.data.finding import Symptom
from loadchaos.traffic.known import FORCING_BIAS
from loadchaos.traffic.marker import markers_in

checks = Checks()

_FOREIGN_RUN = 4
"""A model may write the forced token by chance, but not this many times in a row when its prompt does not hold it."""
NAN_RUN = "!!!"
"""In place of a forced token, this shows logits that are all NaN. That is garbage, and not a lost setting."""


@checks.define("No reply holds text from another request", "cross-talk", NO_TEXT, needs="part")
def _no_foreign_marker(case: Case) -> Result:
    for where, text, _ in case.texts:
        for found in markers_in(text):
            # A request's own marker is the answer that it asks for, so it needs no excuse.
            if not case.request_holds(found):
                title = "A reply holds another request's marker"
                promise = "Nothing of one request reaches another's reply."
                return [Symptom("cross-talk", "marker", title, promise, around(text, found), where=where, mark=found)]
    return [] if case.texts else None


@checks.define(
    "Sampling settings stay with their own request",
    "cross-talk",
    "This needs a server that enforces `logit_bias`, and a profile that forces tokens with it, such as `mixed`.",
    needs="part",
)
def _own_settings(case: Case) -> Result:
    token = case.baseline.forced_text
    if not token or not case.texts:
        return None
    if not case.promises.logit_bias:
        run = token * _FOREIGN_RUN
        for where, text, _ in case.texts:
            if run in text and not case.may_have_copied(token.strip()):
                title = "A reply repeats the token that other requests force"
                promise = "One request's logit_bias does not touch another."
                return [Symptom("cross-talk", "bias", title, promise, around(text, run), where=where, mark=run)]
        return []
    if not is_forced_token(case):
        return None
    for choice in case.choices:
        text = choice.reasoning + choice.content
        stray = text.replace(token.strip(), "").strip()
        if stray and NAN_RUN not in stray:
            title = "A request lost its own sampling settings"
            promise = f"With a logit_bias of {FORCING_BIAS}, every token is {token!r}."
            return [Symptom("cross-talk", "unforced", title, promise, clip(text, 160), mark=stray[:40])]
    return []


def is_forced_token(case: Case) -> bool:
    """Whether the reply can only be the token that the baseline saw forced, again and again up to its limit."""
    promises, baseline = case.promises, case.baseline
    if not promises.logit_bias or promises.shaped or promises.echo or case.has_stops:
        return False
    return promises.logit_bias == {str(baseline.forced_token): FORCING_BIAS} and baseline.enforces("logit_bias")
