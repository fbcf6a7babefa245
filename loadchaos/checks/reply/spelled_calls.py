"""Whether the values in a choice's calls are those that its tokens spell.

A model writes a call as JSON, XML or Python, and a parser may reorder it, escape it anew and convert its types. In all
those forms a text stands between quotes or tags. So the tokens are cut into fields there, and each text of a call
must consist of whole fields. Numbers are compared by their value. An empty text and a truth value have too little of
their own to look for, and are compared with the word that follows their key.
"""

import html
import re
from collections import defaultdict

from loadchaos.apis.promises import Promises
from loadchaos.data.exchange import Choice, clip
from loadchaos.data.json_values import leading_value

_NUMBER = r"\d+(?:\.\d+)?(?:[eE][+-]?\d+)?"
_VALUE = re.compile(rf'(?s)"(?P<text>(?:[^"\\]|\\.)*)"?(?P<colon>\s*:)?|(?P<number>{_NUMBER})|(?P<truth>true|false)')
_ESCAPE = re.compile(r"\\+(?:u([0-9a-fA-F]{4})|x([0-9a-fA-F]{2})|[nrtbf])?")
_NOT_COMPARED = re.compile(r"""[^A-Za-z0-9"'<>]+""")
_APOSTROPHE = re.compile(r"(?<=[A-Za-z0-9])'(?=[A-Za-z0-9])")
_SPECIAL_TOKEN = re.compile(r"<[|\uff5c][^<>\s]{1,64}>|</?s>|<unk>")
_AFTER_KEY = re.compile(r"""\b(\w+)(?=["']?\s*[:=>]\s*["']?\s*(\w*))""", re.ASCII)
_CONVERTED = re.compile(rf"(?i)-?{_NUMBER}|true|false|null|none")
"""A parser may make a text of such a value, which then had no quotes among the tokens."""
_OPPOSITE = {"true": "false", "false": "true"}


def misspelled_value(choice: Choice, spelled: str, promises: Promises) -> str:
    if not choice.calls:
        return ""
    tokens = _Tokens(spelled)
    for call in choice.calls:
        values = list(_VALUE.finditer(call.arguments))
        may_be_cut = choice.finish == "length" or bool(promises.stops or promises.stop_token_ids)
        if call is choice.calls[-1] and (may_be_cut or leading_value(call.arguments) is None):
            values = values[:-1]  # A parser may hold back the end of a cut value, or close it in its own way.
        key = ""
        for value in values:
            if value["colon"]:
                key = value["text"]
            elif not tokens.spell(key, value):
                where = f"the arguments of {clip(call.name, 40)} have {clip(value[0], 120)}"
                return f"{where}, which the tokens do not spell: {spelled[-160:]!r}"
    return ""


def _unescaped(text: str) -> str:
    """However often it was escaped. A control character is dropped, like any blank."""

    def character(escape: re.Match[str]) -> str:
        code = escape[1] or escape[2]
        return chr(int(code, 16)) if code else " "

    return _ESCAPE.sub(character, text)


def _fields(text: str) -> set[str]:
    # Blanks go first, since some vocabularies spell none, and a quote must be told from an apostrophe without them.
    squeezed = re.sub(r"[^!-~]+", "", _unescaped(text))
    return {_NOT_COMPARED.sub("", field) for field in re.split(r"""["'<>]""", _APOSTROPHE.sub("", squeezed))} - {""}


class _Tokens:
    def __init__(self, spelled: str) -> None:
        readings = {spelled, html.unescape(spelled), _SPECIAL_TOKEN.sub("", spelled)}
        self._fields = {field for reading in readings for field in _fields(reading)}
        written = re.findall(_NUMBER, spelled) + re.findall(r"\d+", spelled)
        self._numbers = set(map(float, written))
        self._after_key: dict[str, set[str]] = defaultdict(set)
        for key, word in _AFTER_KEY.findall(_unescaped(spelled)):
            self._after_key[key].add(word.lower())

    def spell(self, key: str, value: re.Match[str]) -> bool:
        following = self._after_key.get(key, set())
        if value["number"]:
            return float(value["number"]) in self._numbers
        if value["truth"]:
            return following != {_OPPOSITE[value["truth"]]}
        text = value["text"]
        if not text:
            return not following or not following.isdisjoint(("", "null", "none"))
        return _fields(text) <= self._fields or self._was_converted(text)

    def _was_converted(self, text: str) -> bool:
        if not _CONVERTED.fullmatch(text):
            return False
        digits = text.lstrip("-")
        return not digits[0].isdigit() or float(digits) in self._numbers
