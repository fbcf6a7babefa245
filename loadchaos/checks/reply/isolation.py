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
    words, token = case.baseline.forced_words, forced_word(case)
    if not words or not case.texts:
        return None
    if token:
        return _without_own_token(case, token)
    favoured = {key for key, bias in case.promises.logit_bias.items() if bias > 0}
    if not favoured <= set(map(str, words)):
        return None  # A token whose text is not known may spell anything.
    for token_id, word in words.items():
        run = word * _FOREIGN_RUN
        for where, text, _ in case.texts:
            if run in text and str(token_id) not in favoured and not case.may_have_copied(word.strip()):
                title = "A reply repeats the token that other requests force"
                promise = "One request's logit_bias does not touch another."
                return [Symptom("cross-talk", "bias", title, promise, around(text, run), where=where, mark=run)]
    return []


def _without_own_token(case: Case, token: str) -> list[Symptom]:
    for choice in case.choices:
        text = choice.reasoning + choice.content
        stray = text.replace(token.strip(), "").strip()
        if stray and NAN_RUN not in stray:
            title = "A request lost its own sampling settings"
            promise = f"With a logit_bias of {FORCING_BIAS}, every token is {token!r}."
            seen = clip(text, 160)
            for word in case.baseline.forced_words.values():
                if word.strip() in stray:
                    seen += f"; other requests force {word!r}"
            return [Symptom("cross-talk", "unforced", title, promise, seen, mark=stray[:40])]
    return []


def forced_word(case: Case) -> str:
    """The text of the one token that the reply can only repeat up to its limit; empty if there is none."""
    promises, baseline = case.promises, case.baseline
    if len(promises.logit_bias) != 1 or promises.shaped or promises.echo or case.has_stops:
        return ""
    for token, word in baseline.forced_words.items():
        if promises.logit_bias.get(str(token)) == FORCING_BIAS and baseline.enforces("logit_bias"):
            return word
    return ""
