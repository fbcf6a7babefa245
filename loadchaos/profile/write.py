"""A profile as YAML that loads back to the same profile."""

import json
import os
import re
from collections.abc import Mapping
from typing import Any, Literal, get_origin

from msgspec import Struct

from loadchaos.data.op import Cue, Op
from loadchaos.data.profile import Profile, Workload
from loadchaos.data.redact import Redactor
from loadchaos.data.units import NAME
from loadchaos.profile.keys import default_of, fields_of, form_of, member_of, type_of
from loadchaos.profile.mistakes import Key
from loadchaos.profile.spelling import TRUTHS, write_duration
from loadchaos.profile.variables import REFERENCE

_WIDTH = 110
_PLAIN = re.compile(r"[A-Za-z/][\w./@+=-]*(?:(?::| )[\w./@+=-]+)*", re.ASCII)
_UNPRINTABLE = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff\ufdd0-\ufdef\ufeff\ufffe\uffff]")
_OPENING = re.compile(rf"\$\{{(?:({NAME})(:-[^{{}}]*)?\}})?")

Written = str | list["Written"] | dict[str, "Written"]
"""Keys and values in their final spelling, not yet laid out."""


def dump_profile(
    profile: Profile, redactor: Redactor, templates: Mapping[Key, str] | None = None, *, portable: bool = False
) -> str:
    """Defaults are left out and secrets become placeholders. `templates` are written in place of their values.

    A `portable` profile loads without the variables of its commands and notes. The shell asks for them instead.
    """
    written = _Writer(redactor, templates or {}, portable).value(profile, Profile, ())
    return "\n".join(_block(written, "") if written else ["{}"]) + "\n"


def quote(text: str) -> str:
    """As a YAML scalar that stays text."""
    if _PLAIN.fullmatch(text) and text.lower() not in (*TRUTHS, "null", "y", "n"):
        return text
    return _json_string(text)


def _json_string(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: f"\\u{ord(match[0]):04x}", json.dumps(text, ensure_ascii=False))


class _Writer:
    def __init__(self, redactor: Redactor, templates: Mapping[Key, str], portable: bool) -> None:
        self._redactor = redactor
        self._templates = templates
        self._portable = portable

    def value(self, value: Any, annotation: Any, key: Key) -> Written:
        form = form_of(annotation)
        # Text in a body is always quoted, so that a body reads as JSON.
        write_text = _json_string if form == "json" else quote
        if key in self._templates:
            template = self._template(self._templates[key], command=form == "command")
            return template if form == "json" and not isinstance(value, str) else write_text(template)
        match value:
            case Struct():
                return self._section(value, annotation, key)
            case dict():
                member = member_of(annotation)
                return {
                    write_text(self._redactor.value(str(name))): self.value(item, member, (*key, name))
                    for name, item in value.items()
                }
            case (low, high) if form == "span" and low == high and not self._templated(key):
                return str(low)
            case list() | tuple():
                return [self.value(item, member_of(annotation), (*key, index)) for index, item in enumerate(value)]
            case str() if get_origin(annotation) is Literal:
                return write_text(value)
            case str():
                return write_text(self._text(value, key, command=form == "command"))
            case int() | float() if form == "duration":
                return write_duration(value)
            case int() if form == "json":
                # A key that is all digits becomes a variable without quotes, which is read back as a number.
                (hidden,) = self._redactor.data({str(key[-1]): value}).values()
                return hidden if isinstance(hidden, str) else json.dumps(value)
        return json.dumps(value) if form == "json" else json.dumps(value).removesuffix(".0")

    def _section(self, value: Any, annotation: Any, key: Key) -> Written:
        fields = fields_of(annotation)
        names = [
            name
            for name, field in fields.items()
            if getattr(value, field.name) != default_of(field)
            or self._templated((*key, name))
            or (isinstance(value, Workload) and name == "kind")
            # Beside `of`, a missing event would be read as `end`.
            or (isinstance(value, Cue) and name == "event" and value.of)
        ]
        if isinstance(value, Cue) and names in ([], ["delay"]):
            return self.value(value.delay, fields["delay"].type, (*key, "delay"))
        if isinstance(value, Op) and value.action:
            names.remove("body")
        names.sort(key=lambda name: {"name": -1, "body": 1, "steps": 1}.get(name, 0))
        return {
            name: self.value(getattr(value, fields[name].name), type_of(annotation, name, names), (*key, name))
            for name in names
        }

    def _templated(self, key: Key) -> bool:
        return any(inner[: len(key)] == key for inner in self._templates)

    def _text(self, text: str, key: Key, *, command: bool) -> str:
        is_remark = key[:1] == ("description",) or key[:2] == ("target", "notes")

        def escape_unless_variable(match: re.Match[str]) -> str:
            name, default = match.groups()
            is_placeholder = self._redactor.restore(match[0]) != match[0]
            is_variable = is_placeholder or (command and name and (default or name in os.environ))
            if not is_variable or (self._portable and is_remark):
                return "$" + match[0]
            return f"$${{{name}?}}" if self._portable and command and not default else match[0]

        hidden = self._redact(text, command=True) if command else self._redactor.value(text, _label(key))
        return _OPENING.sub(escape_unless_variable, hidden)

    def _template(self, template: str, *, command: bool) -> str:
        def without_secret_default(match: re.Match[str]) -> str:
            default = match["default"] or ""
            return match[0] if self._redactor.text(default) == default else f"${{{match['name']}}}"

        return self._redact(REFERENCE.sub(without_secret_default, template), command=command)

    def _redact(self, text: str, *, command: bool) -> str:
        if not command:
            return self._redactor.text(text)

        def reopen(match: re.Match[str]) -> str:
            # The shell expands nothing between single quotes, so they are closed around a new placeholder.
            hidden = self._redactor.text(match[0])
            if not match[0].startswith("'"):
                return hidden
            return _OPENING.sub(lambda found: found[0] if found[0] in match[0] else f"'\"{found[0]}\"'", hidden)

        return self._redactor.text(re.sub(r"""\\.|"(?:[^"\\]|\\.)*"|'[^']*'""", reopen, text))


def _label(key: Key) -> str:
    """The name that a value stands under, also as a member of a list."""
    return next(part for part in reversed(key) if isinstance(part, str))


def _flow(written: Written) -> str:
    if isinstance(written, dict):
        return "{" + ", ".join(f"{name}: {_flow(item)}" for name, item in written.items()) + "}"
    return written if isinstance(written, str) else "[" + ", ".join(map(_flow, written)) + "]"


def _block(written: Written, indent: str) -> list[str]:
    """One member a line; a member that is too wide for its line becomes a block too."""
    if isinstance(written, str):
        return [indent + written]
    members = [(f"{name}:", item) for name, item in written.items()] if isinstance(written, dict) else []
    members += [("-", item) for item in written] if isinstance(written, list) else []
    lines = []
    for lead, item in members:
        line = f"{indent}{lead} {_flow(item)}"
        section = not indent and (isinstance(item, dict) or any(isinstance(member, dict) for member in item))
        if isinstance(item, str) or not item or (len(line) <= _WIDTH and not section):
            lines.append(line)
            continue
        first, *rest = _block(item, indent + "  ")
        lines += [f"{indent}- {first.lstrip()}", *rest] if lead == "-" else [indent + lead, first, *rest]
    return lines
