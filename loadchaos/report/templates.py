"""The HTML templates in page/. Whatever they print is escaped, stripped of controls and bounded in length."""

from functools import cache
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined, Template, pass_context
from jinja2.runtime import Context
from markupsafe import Markup

from loadchaos.data import text
from loadchaos.data.exchange import clip

_FOLDER = Path(__file__).with_name("page")
_LONGEST = 2000


def template(name: str) -> Template:
    return _environment().get_template(name)


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(_FOLDER),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_finalize,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    formats = (text.number, text.counted, text.percent, text.milliseconds, text.duration, text.clock, text.tail)
    environment.filters.update({function.__name__: function for function in formats})
    environment.filters["whole"] = lambda value: Markup.escape(text.plain(value))
    environment.globals["asset"] = lambda name: Markup((_FOLDER / name).read_text(encoding="utf-8"))
    return environment


@pass_context
def _finalize(context: Context, value: object) -> object:
    return text.plain(clip(value, context.get("longest", _LONGEST))) if type(value) is str else value
