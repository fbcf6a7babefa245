"""Short runs with actions, and what their histories say."""

import time

from drive.servers import profile_for
from harness import launched

import loadchaos
from loadchaos.data import events
from loadchaos.store.database import read_history

MARKS = (
    events.ActionBegan, events.ActionEnded, events.ActionUndone, events.Serving, events.Disturbed, events.LoadEnded,
    events.LoadCleared,
)  # fmt: skip


def steady(url, actions, target=None, seconds=1.5, **keys):
    load = {"duration": seconds, "concurrency": 2}
    workloads = [{"kind": "chat", "stream": 1, "max_tokens": 16}]
    keys = {"load": load, "workloads": workloads, "chaos": {"cancel": 0, "actions": actions}} | keys
    return profile_for(url, target, **keys)


def on_launched(actions, *flags, target=None, **keys):
    url, launch = launched(*flags)
    return steady(url, actions, {"launch": launch.removeprefix("target.launch=")} | (target or {}), **keys)


def run(profile, folder):
    return loadchaos.run(profile, out=folder)


def history(folder, *kinds):
    return [event for event in read_history(folder) if isinstance(event, kinds)]


def story(folder):
    """The names of the events that matter to actions, from the first action on."""
    names = [type(event).__name__ for event in history(folder, *MARKS)]
    return names[names.index("ActionBegan") :]


def load_rows(folder):
    return [event.row for event in history(folder, events.Ended) if not event.row.probe]


def paced(request):
    time.sleep(0.02)
    request.answer()


def admin(request):
    """A gate for `serve` that takes each call under /admin."""
    return request.path.startswith("/admin") and request.reply({})


def admin_calls(server):
    return [request.path for request in server.requests if request.path.startswith("/admin")]
