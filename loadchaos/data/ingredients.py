"""The names of the kinds of request. They are defined in plan/ingredients/kinds.py, which new code imports."""

KINDS = (
    "plain", "completions", "json-object", "json-schema", "regex", "choice", "grammar", "tool-auto", "tool-required",
    "tool-named",
)  # fmt: skip
