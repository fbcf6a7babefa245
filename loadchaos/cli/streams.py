"""Standard output and error that write no secret.

They outlive their reader, so that `| head` never changes the exit status.
"""

import errno
import io
import os
import re
import sys
from functools import partial
from typing import Any, TextIO

from loadchaos.data import outlet
from loadchaos.data.credentials import looks_secret, secrets_in_text, secrets_in_url, without_scheme
from loadchaos.data.secret_text import SecretText, is_distinctive

_READER_GONE = (errno.EPIPE, errno.EIO)
"""A closed pipe, and a terminal that has hung up."""


class _Descriptor(io.FileIO):
    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno not in _READER_GONE:
                raise
            return len(data)


class _Redacting(io.TextIOWrapper):
    def write(self, text: str, /) -> int:
        # click tells a text stream from a binary one by whether writing bytes to it raises TypeError.
        super().write(outlet.redacted(text) if isinstance(text, str) else text)
        return len(text)


def reopen_streams() -> None:
    outlet.register(partial(SecretText(_given_secrets(sys.argv[1:])).replaced, spare_words=True))
    sys.stdout, sys.stderr = (stream and _reopened(stream) for stream in (sys.stdout, sys.stderr))


def _given_secrets(arguments: list[str]) -> dict[str, str]:
    """What can be told before a profile is read: a usage error may repeat an argument."""
    arguments = [argument for argument in arguments if ".client_key=" not in argument]  # That one names a file.
    in_arguments = list(secrets_in_text(" ".join(arguments)))
    addresses = [argument for argument in arguments if re.match(r"[\w.%-]+:[^\s/@]+@[\w.-]+(:\d+)?(/|$)", argument)]
    in_arguments += [secret for address in addresses for secret in secrets_in_url(address)]
    placeholders = {secret: "${SECRET}" for secret in in_arguments if is_distinctive(secret) and "$" not in secret}
    for name, value in sorted(os.environ.items()):
        if looks_secret(name) and is_distinctive(without_scheme(value)) and not os.path.exists(value):
            placeholders[without_scheme(value)] = f"${{{name}}}"
    return placeholders


def _reopened(stream: TextIO) -> TextIO:
    buffer = io.BufferedWriter(_Descriptor(stream.fileno(), "w", closefd=False))
    return _Redacting(buffer, stream.encoding, "backslashreplace", line_buffering=True)
