"""The ingredients that follow from a workload's own keys: what a request asks for, and the shape of its tools."""

from collections.abc import Callable
from dataclasses import dataclass

from loadchaos.apis import EMBEDDING
from loadchaos.data.op import Op
from loadchaos.data.profile import Workload
from loadchaos.traffic.draft import Draft, variants
from loadchaos.traffic.ingredients import effects
from loadchaos.traffic.ingredients.entry import Ingredient
from loadchaos.traffic.ingredients.pairs import Pair, second_turn
from loadchaos.traffic.per_api import absence, embedder

TOOL_RESULT = "tool-result"


@dataclass(frozen=True, kw_only=True)
class Kind(Ingredient):
    workload: Workload
    """A workload that sends only this kind."""


@dataclass(frozen=True, kw_only=True)
class ToolShape(Ingredient):
    setting: str
    """The key of a tools workload that gives its share."""
    share: float
    """That share in a hunt's round."""
    pair: Callable[[Pair], list[Op]] | None = None
    """Makes the group's two requests, if it takes two."""


_KINDS = (
    Kind("plain", "kind", "A chat request with free text.", weight=5, workload=Workload("chat")),
    Kind(
        "completions",
        "kind",
        "Free text from the Completions API.",
        needs=("completions",),
        workload=Workload("chat", api="completions"),
    ),
    Kind(
        "json-object",
        "kind",
        "The reply must be JSON.",
        needs=("json_object",),
        weight=2,
        workload=Workload("structured", formats=["json_object"]),
    ),
    Kind(
        "json-schema",
        "kind",
        "The reply must fit a JSON schema.",
        needs=("json_schema",),
        weight=3,
        workload=Workload("structured", formats=["json_schema"]),
    ),
    Kind(
        "regex",
        "kind",
        "The reply must match a regex.",
        needs=("regex",),
        workload=Workload("structured", formats=["regex"]),
    ),
    Kind(
        "choice",
        "kind",
        "The reply must be one of two texts.",
        needs=("choice",),
        workload=Workload("structured", formats=["choice"]),
    ),
    Kind(
        "grammar",
        "kind",
        "The reply must follow a grammar.",
        needs=("grammar",),
        workload=Workload("structured", formats=["grammar"]),
    ),
    Kind("tool-auto", "kind", "A tool is offered.", needs=("tools",), workload=Workload("tools", tool_choice=["auto"])),
    Kind(
        "tool-required",
        "kind",
        "Some tool must be called.",
        needs=("tool_required",),
        weight=2,
        workload=Workload("tools", tool_choice=["required"]),
    ),
    Kind(
        "tool-named",
        "kind",
        "One named tool must be called.",
        needs=("tool_named",),
        weight=2,
        workload=Workload("tools", tool_choice=["named"]),
    ),
    Kind(
        "embeddings",
        "kind",
        "A batch of texts is embedded.",
        obstacle=lambda baseline: "" if embedder(baseline) else absence(baseline, EMBEDDING) or "it needs the probes",
        weight=2,
        most_per_round=100,  # A batch holds many prompts, so a slow server gets none while the hunt goes broad.
        workload=Workload("embeddings"),
    ),
)
_TOOL_SHAPES = (
    ToolShape(
        "tool-parallel",
        "tools",
        "The prompt asks for two calls.",
        needs=("tools",),
        acted=effects.judged,
        setting="parallel",
        share=0.5,
    ),
    ToolShape(
        "tool-no-parameters",
        "tools",
        "The tool has no parameters.",
        needs=("tools",),
        acted=effects.judged,
        setting="no_parameters",
        share=0.3,
    ),
    ToolShape(
        TOOL_RESULT,
        "tools",
        "A second turn returns the result of the call that was made.",
        needs=("tools",),
        acted=lambda op, row: op.start.of != "" and effects.began(op, row),
        setting="second_turn",
        share=0.4,
        pair=second_turn,
    ),
)

KINDS = {kind.name: kind for kind in _KINDS}
"""What a request asks for. Each has exactly one, unless its body is the user's."""
TOOL_SHAPES = {shape.name: shape for shape in _TOOL_SHAPES}
KIND_OF_VARIANT = {variants(kind.workload)[0]: kind.name for kind in _KINDS}


def names_in(draft: Draft) -> list[str]:
    """The kind and the tool shapes of a request that has been built."""
    shapes = [shape.name for setting in draft.settings for shape in _TOOL_SHAPES if shape.setting == setting]
    return [*shapes, KIND_OF_VARIANT[draft.variant]] if draft.variant else []
