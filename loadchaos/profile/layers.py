"""One tree from a profile, those that it extends, the flags and `--set`."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from loadchaos.data.errors import UsageError
from loadchaos.data.profile import Profile
from loadchaos.profile.catalog import bundled_profiles, find_profile
from loadchaos.profile.convert import long_form
from loadchaos.profile.keys import form_of, member_of
from loadchaos.profile.mistakes import Mistakes, Place
from loadchaos.profile.spelling import read_duration
from loadchaos.profile.tree import MAX_DEPTH, Node, from_data, parse_yaml
from loadchaos.profile.variables import expand
from loadchaos.traffic.inputs.text import read_text

MAX_EXTENDS = 16
DEFAULT_WORKLOADS = [{"kind": "chat", "weight": 6}, {"kind": "structured", "weight": 2}, {"kind": "tools", "weight": 2}]
_LEVELS = {"concurrency", "rate", "stages"}
_ENDS = {"duration", "requests"}


def read_tree(path: Path, mistakes: Mistakes, extended_by: tuple[Path, ...] = ()) -> Node:
    place = Place(str(path), path.absolute().parent, line=1)
    tree = parse_yaml(read_text(path, place.source), place, mistakes)
    return extend(tree, mistakes, (*extended_by, path.resolve()))


def extend(tree: Node, mistakes: Mistakes, chain: tuple[Path, ...] = ()) -> Node:
    """The tree laid over the profile that its `extends` names."""
    if tree.null:
        return Node({}, tree.place)
    if not isinstance(tree.value, dict):
        raise UsageError(f"{tree.place}: a profile is made of `key: value` lines; `loadchaos init` writes one")
    own = dict(tree.value)
    base = own.pop("extends", None)
    tree = Node(own, tree.place)
    if base is None or base.null:
        return tree
    try:
        if not isinstance(base.value, str):
            raise ValueError("name one file or bundled profile")
        name = expand(base.value)
        path = find_profile(name, base.place.folder)
        if path.resolve() in chain:
            # A file called `mixed` may extend the bundled profile of that name.
            path = bundled_profiles().get(name, path)
        if path.resolve() in chain:
            raise ValueError(f"a cycle: {' -> '.join(file.name for file in (*chain, path))}; remove one `extends`")
        if len(chain) > MAX_EXTENDS:
            raise ValueError(f"more than the limit of {MAX_EXTENDS} profiles extend one another")
    except ValueError as error:
        mistakes.add(base.place, ("extends",), str(error))
        return tree
    merged = _merge(read_tree(path, mistakes, chain), tree)
    return _drop_alternatives(merged, _load_keys(tree), set())


def override(tree: Node, options: Mapping[str, Any], sets: Sequence[str], mistakes: Mistakes) -> Node:
    here = Path.cwd()
    flags = [
        (tuple(key.split(".")), from_data(value, Place(f"--{key.rpartition('.')[2]}", here), mistakes))
        for key, value in options.items()
        if value is not None
    ]
    assignments = [found for text in sets if (found := _assignment(text, Place("--set", here), mistakes))]
    earlier: set[str] = set()
    for level in flags, assignments:
        given: set[str] = set()
        for key, node in level:
            if key[0] == "workloads" and len(key) > 1 and not tree.members.keys() & {"workloads", "scripts"}:
                tree = _put(tree, Profile, ("workloads",), from_data(DEFAULT_WORKLOADS, tree.place, mistakes))
            try:
                tree = _put(tree, Profile, key, node)
            except ValueError as error:
                mistakes.add(node.place, key, str(error))
            if key[0] == "load" and len(key) <= 2:
                given |= _load_keys(_put(Node({}, node.place), Profile, key, node))
        tree = _drop_alternatives(tree, given, earlier)
        earlier = given
    return tree


def _assignment(text: str, place: Place, mistakes: Mistakes) -> tuple[tuple[str, ...], Node] | None:
    name, equals, value = text.partition("=")
    key = tuple(re.sub(r"\[(\d+)\]", r".\1", name.strip()).split("."))
    if not equals or not all(key) or len(key) > MAX_DEPTH:
        mistakes.add(place, (), "write KEY=VALUE, as in --set load.duration=90s")
        return None
    annotation: Any = Profile
    for part in key:
        # The index may be left out of a list that has one item.
        if form_of(annotation) == "list" and not part.isdecimal():
            annotation = member_of(annotation)
        annotation = member_of(annotation, part)
    if form_of(annotation) in ("str", "command", "path", "verbatim") and not re.fullmatch(
        r"""\s*("([^"\\]|\\.)*"|'[^']*')\s*""", value
    ):
        # The shell has already quoted it once, and a command is seldom a valid YAML value.
        return key, Node(value, place, plain=True)
    try:
        return key, parse_yaml(value, place, mistakes)
    except UsageError as error:
        mistakes.add(place, key, str(error).removeprefix(f"{place}: "))
        return None


def section_of(tree: Node, name: str) -> dict[str, Node]:
    return tree.members[name].members if name in tree.members else {}


def _merge(base: Node | None, over: Node) -> Node:
    """Mappings merge key by key; anything else is replaced."""
    if not isinstance(over.value, dict):
        return over
    under = base.members if base else {}
    return Node(under | {name: _merge(under.get(name), item) for name, item in over.value.items()}, over.place)


def _put(tree: Node | None, annotation: Any, key: Sequence[str], node: Node, parent: str = "") -> Node:
    """A copy of the tree with one value set. Aliases share their nodes, so nothing is changed in place."""
    if not key:
        return node if parent.isdecimal() else _merge(tree, node)
    name, rest, form = key[0], key[1:], form_of(annotation)
    tree = long_form(tree, annotation) if tree else Node({}, node.place)
    items = list(tree.value) if isinstance(tree.value, list) else []
    if form not in ("list", "span") and not items:
        member = _put(tree.members.get(name), member_of(annotation, name), rest, node, name)
        return Node(tree.members | {name: member}, tree.place)
    if not name.isdecimal() and form == "list" and len(items) <= 1:
        name, rest = "0", key
    if not name.isdecimal() or int(name) > len(items):
        raise ValueError(f"{parent} is a list of {len(items)}; after it, write an index from 0 to {len(items)} (new)")
    index = int(name)
    old = items[index] if index < len(items) else None
    items[index : index + 1] = [_put(old, member_of(annotation, name), rest, node, name)]
    return Node(items, tree.place)


def _load_keys(tree: Node) -> set[str]:
    return {name for name, node in section_of(tree, "load").items() if not node.null and node.value != []}


def _drop_alternatives(tree: Node, given: set[str], earlier: set[str]) -> Node:
    """Drops the load settings that the `given` ones replace, such as concurrency for rate. Flags gave `earlier`."""
    load = tree.members.get("load")
    if load is None or not given:
        return tree
    kept = load.members
    dropped = (_LEVELS if given & _LEVELS else set()) - given
    # New stages bring their own length: scaling them to an inherited duration would surprise.
    dropped |= (_ENDS if given & (_ENDS | {"stages"}) else set()) - given - earlier
    stages = kept.get("stages")
    kept = {name: node for name, node in kept.items() if name not in dropped}
    if stages and "stages" in dropped and "duration" not in kept and "requests" not in given | earlier:
        with suppress(KeyError, ValueError):
            if total := sum(read_duration(expand(str(part.members["duration"].value))) for part in stages.items):
                kept["duration"] = Node(repr(total), stages.place)
    return Node(tree.members | {"load": Node(kept, load.place)}, tree.place)
