"""From a history to findings: the view, windows, blame, identity and the ledger. It names no single check."""
