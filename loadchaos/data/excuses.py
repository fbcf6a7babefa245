"""The rules by which a symptom is not held against the server. summary.json counts what each one excused."""

from typing import Literal

Excuse = Literal[
    # Windows.
    "action-window", "restart-window", "tester-paused", "weights-changed",
    # Effects of another finding.
    "crash-casualty", "effect-of-another", "logged-with-failure",
    # Controls.
    "happens-alone", "awaits-control", "feature-refused", "varies-alone",
    # What may explain one reply.
    "in-the-prompt", "cut-short", "request-settings", "hidden-tokens", "seen-at-baseline", "allowed-by-api",
    "may-be-refused", "load-shedding", "key-refused",
    # Other causes that a check has seen.
    "other-clients", "tester-overloaded", "load-changed", "not-lasting", "waited-in-queue", "long-prefill",
    "logged-at-start", "logged-for-our-doing", "gateway-timer", "batching-noise", "cache-eviction", "check-failed",
    # The user's word.
    "profile-rule",
]  # fmt: skip
"""docs/findings.md describes each."""
