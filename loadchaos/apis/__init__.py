"""One module for each API. Nothing else knows the shape of a body or of a reply on the wire. No I/O."""

from msgspec.structs import replace

from loadchaos.apis import chat
from loadchaos.apis.promises import Promises
from loadchaos.data.op import Op


def promises_of(op: Op) -> Promises:
    return replace(chat.promises(op.body), templated=op.api == "chat")
