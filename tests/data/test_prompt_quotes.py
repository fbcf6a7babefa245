import html
import json
from urllib.parse import quote

import pytest

from loadchaos.data.prompt_quotes import PromptQuotes

PROMPT = "Marmalade Ötter <owes> 4711 to the clinic\nin Zürich 工资很高"
QUOTES = {
    "whole": PROMPT,
    "clipped": PROMPT[:13] + "…",
    "clipped in its first word": PROMPT[:6] + "...",
    "its end": "…" + PROMPT[-22:],
    "json": json.dumps(PROMPT),
    "json in json": json.dumps(json.dumps(PROMPT)),
    "bytes": repr(PROMPT.encode()),
    "url": quote(PROMPT),
    "html": html.escape(PROMPT).encode("ascii", "xmlcharrefreplace").decode(),
    "upper case": PROMPT.upper(),
    "tokens": repr(PROMPT.split()),
    "one word": "'clinic'",
    "wrapped": "Marmalade Ötter <ow\nes> 4711",
}


def what_is_left(text):
    return "".join(letter for letter in text if letter not in '…" \n')


@pytest.mark.parametrize("form", QUOTES)
def test_any_quote_of_a_failed_requests_prompt_goes(form):
    message = f"cannot handle {QUOTES[form]} (limit 30)"
    assert what_is_left(PromptQuotes([message], failed=[PROMPT], others=[]).removed(message)) == "cannothandle(limit30)"


@pytest.mark.parametrize("form", ["whole", "its end", "json in json", "url", "one word"])
def test_another_prompt_is_known_by_a_phrase(form):
    message = f"batch failed: {QUOTES[form]}"
    quotes = PromptQuotes([message], failed=["Hello"], others=["Why has my batch of bread failed?", PROMPT])
    assert what_is_left(quotes.removed(message)) == "batchfailed:"


def test_a_message_that_quotes_nothing_stays_whole():
    message = "The index is out of range in the scheduler"
    assert PromptQuotes([message], failed=[PROMPT], others=["Which index is best?"]).removed(message) == message
