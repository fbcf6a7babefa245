"""The ingredients that requests are made of, each with the features that the server must not refuse."""

from loadchaos.data.baseline import FeatureName

Needs = dict[str, tuple[FeatureName, ...]]

KINDS: Needs = {
    "plain": (),
    "completions": ("completions",),
    "json-object": ("json_object",),
    "json-schema": ("json_schema",),
    "regex": ("regex",),
    "choice": ("choice",),
    "grammar": ("grammar",),
    "tool-auto": ("tools",),
    "tool-required": ("tool_required",),
    "tool-named": ("tool_named",),
}
"""What a request asks for: exactly one of these."""

TOOL_SHAPES: Needs = {"tool-parallel": ("tools",), "tool-no-parameters": ("tools",), "tool-result": ("tools",)}

MODIFIERS: Needs = {
    "long-prompt": (),
    "context-edge": (),
    "shared-prefix": (),
    "multibyte": (),
    "image": ("images",),
    "long-output": (),
    "no-limit": (),
    "cut-short": (),
    "one-token": (),
    "reasoning-end": ("reasoning",),
    "ignore-eos": ("ignore_eos",),
    "logprobs": ("logprobs",),
    "penalties": ("penalties",),
    "seed": (),
    "n": ("n",),
    "logit-bias": ("logit_bias",),
    "stop-string": ("stop",),
    "stop-token": ("stop_token_ids",),
    "other-model": (),
    "same-id": (),
    "overlong": (),
    "broken-schema": (),
    "bad-values": (),
}
"""Changes to a request's body or headers, applied in this order."""

INVALID = ("overlong", "broken-schema", "bad-values")
"""The modifiers that make a request wrong on purpose."""

CLIENTS: Needs = {
    "leave-early": (),
    "leave-decoding": (),
    "leave-together": (),
    "leave-uploading": (),
    "half-close": (),
    "read-slowly": (),
    "stop-reading": (),
}
"""How its client misbehaves: at most one of these."""

COMPANIONS: Needs = {"twin": (), "retry": (), "during-prefill": ()}
"""A second request in the same group."""

CONDITIONS: Needs = {"streamed": (), "not-streamed": (), "saturate": ()}

ADDABLE: Needs = MODIFIERS | CLIENTS | COMPANIONS
"""What a workload's `ingredients` may name."""

INGREDIENTS: Needs = KINDS | TOOL_SHAPES | ADDABLE | CONDITIONS
