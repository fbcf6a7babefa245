"""Short forms, rewritten as the long ones."""

from msgspec.structs import replace

from loadchaos.data.op import Cue
from loadchaos.profile.shapes import Shape
from loadchaos.profile.tree import Node

NOTES_LABEL = "notes"


def desugar(node: Node, shape: Shape, name: str | int) -> Node:
    """`name` is the key that holds the node."""
    value, place = node.value, node.place
    if node.null:
        return node
    if shape.kind == "list" and not isinstance(value, list):
        return Node([node], place)
    if shape.cls is Cue and isinstance(value, str):
        return Node({"delay": node}, place)
    if shape.cls is Cue and isinstance(value, dict) and "event" not in value and "of" in value:
        return Node({"event": Node("end", place), **value}, place) if value["of"].value else node
    if shape.kind == "map" and name == NOTES_LABEL and isinstance(value, str):
        return Node({NOTES_LABEL: node}, place)
    if shape.kind == "map" and shape.choices and not isinstance(value, dict):
        shares: dict[str, Node] = {}
        for item in value if isinstance(value, list) else [node]:
            if isinstance(item.value, list):
                return node
            shares |= item.value if isinstance(item.value, dict) else {item.value: replace(item, value="1")}
        return Node(shares, place)
    return node
