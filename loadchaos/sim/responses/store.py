"""The finished responses that a later request may continue by `previous_response_id`."""

from collections import OrderedDict
from typing import NamedTuple

from loadchaos.sim.request import Json, Refusal, typed
from loadchaos.sim.traits import Traits

_CAPACITY = 10_000  # Real servers keep all. This limit keeps a simulator that runs for days within its memory.


class Stored(NamedTuple):
    response: Json
    conversation: list[Json]  # These are the chat messages up to and with its output, without any instructions.


class Store:
    def __init__(self, traits: Traits) -> None:
        self._traits = traits
        self._stored: OrderedDict[str, Stored] = OrderedDict()  # The least recently used is first.

    def will_keep(self, body: Json) -> bool:
        if typed(body, "background", bool, False) and self._traits.chaining != "ignored":
            raise Refusal(400, "`background` is not supported.")
        if self._traits.family == "dynamo" and body.get("store") is True:
            raise Refusal(400, "`store: true` is not supported.")
        return bool(typed(body, "store", bool, True)) and self._traits.chaining == "works"

    def history(self, body: Json) -> list[Json]:
        previous = typed(body, "previous_response_id", str, None)
        if previous is None or self._traits.chaining == "ignored":
            return []
        if self._traits.chaining == "refused":
            raise Refusal(400, "`previous_response_id` is not supported.")
        return self.get(previous).conversation

    def get(self, response_id: str) -> Stored:
        if response_id not in self._stored:
            raise Refusal(404, f"Response with id '{response_id}' not found.")
        self._stored.move_to_end(response_id)
        return self._stored[response_id]

    def put(self, response: Json, conversation: list[Json]) -> None:
        self._stored[response["id"]] = Stored(response, conversation)
        if len(self._stored) > _CAPACITY:
            self._stored.popitem(last=False)
