"""The symptoms of single exchanges through a gateway, told apart by their API."""

from msgspec.structs import replace

from loadchaos.apis import APIS, DEFAULT
from loadchaos.checks.reply.replies import Replies
from loadchaos.data import events
from loadchaos.data.finding import Key, Symptom
from loadchaos.gateway import verdict
from loadchaos.judge.check import Occurrence
from loadchaos.judge.view import View
from loadchaos.traffic.per_api import qualified


class GatewayReplies(Replies):
    reply_checks = verdict.CHECKS

    def __init__(self, view: View) -> None:
        super().__init__(view)
        self._seen_on_chat: set[Key] = set()

    def occurrence(self, symptom: Symptom, event: events.Ended) -> Occurrence:
        """A gateway has other code for each API that it translates. What it does not do on chat is another defect."""
        api, key = self.view.traffic.ended[-1].op.api, (symptom.code, symptom.cause)
        if api == DEFAULT or not event.transit:
            self._seen_on_chat.add(key)
        elif key not in self._seen_on_chat:
            title = f"On {APIS[api].title}: {symptom.title}"
            symptom = replace(symptom, cause=qualified(symptom.cause, api), title=title)
        return super().occurrence(symptom, event)
