"""A session's requests cross the pipe as what each adds to the last, so both ends hold each message once."""

from msgspec import Struct
from msgspec.structs import replace

from loadchaos.data.events import Sent
from loadchaos.data.units import Json


class Delta(Struct):
    """A `Sent` whose lists, such as messages and tools, lack the items with which an earlier body starts too."""

    sent: Sent
    shared: dict[str, int]
    """How many items each list lacks."""


class Bodies:
    """The latest body of each session, and the first with each prefix. Both ends of a pipe keep the same."""

    def __init__(self) -> None:
        self._by_group: dict[str, Json] = {}
        self._by_prefix: dict[str, Json] = {}

    def pack(self, sent: Sent) -> Delta:
        body, earlier = sent.op.body, self._earlier(sent)
        shared = {field: count for field, items in body.items() if (count := _common(items, earlier.get(field)))}
        self._remember(sent)
        rest = body | {field: body[field][count:] for field, count in shared.items()}
        return Delta(replace(sent, op=replace(sent.op, body=rest)), shared)

    def unpack(self, delta: Delta) -> Sent:
        body, earlier = delta.sent.op.body, self._earlier(delta.sent)
        for field, count in delta.shared.items():
            body[field] = earlier[field][:count] + body[field]
        self._remember(delta.sent)
        return delta.sent

    def forget(self, group: str) -> None:
        self._by_group.pop(group, None)

    def clear(self) -> None:
        self._by_group.clear()
        self._by_prefix.clear()

    def _earlier(self, sent: Sent) -> Json:
        return self._by_group.get(sent.row.group) or self._by_prefix.get(sent.op.prefix, {})

    def _remember(self, sent: Sent) -> None:
        self._by_group[sent.row.group] = sent.op.body
        self._by_prefix.setdefault(sent.op.prefix, sent.op.body)


def _common(items: object, others: object) -> int:
    """How many items two lists start with alike. A text, such as a system prompt, is shared whole or not at all."""
    if isinstance(items, str):
        return len(items) if items == others else 0
    if not (isinstance(items, list) and isinstance(others, list)):
        return 0
    differences = (at for at, (item, other) in enumerate(zip(items, others, strict=False)) if item != other)
    return next(differences, min(len(items), len(others)))
