"""The phrases by which a server's log or message says that its engine is gone."""

import re

FATAL_PHRASES = (
    # Engines and their launchers
    "EngineCore encountered a fatal error", "EngineCore encountered an issue", "EngineDeadError",
    "AsyncLLM output_handler failed", "WorkerProc hit an exception", "Scheduler hit an exception",
    "TokenizerManager hit an exception", "tokenizerManager hit an exception", "died unexpectedly",
    "exited unexpectedly", "SIGQUIT received", "Received sigquit", "watchdog timeout", "memory leak detected",
    "GGML_ASSERT", "GGML_ABORT", "CppExecutorError", "Initiating Dynamo Runtime shutdown", "process has terminated",
    "process no longer running", "model runner has unexpectedly stopped", "Shard ", "Webserver Crashed",
    "Failed to advance FSM", "grammar rejected tokens", "Compute error", "Invalid input batch",
    # PyTorch, NCCL and the GPU runtimes
    "CUDA error", "CUDA out of memory", "HIP error", "HIP out of memory", "NCCL error",
    "Watchdog caught collective operation timeout", "Some NCCL operations have failed or timed out",
    "watchdog got stuck for", "Memory access fault by GPU", "HW Exception by GPU",
    # The runtimes of C++, Python, Rust and Go
    "terminate called without", "what():", "Segmentation fault", "Fatal Python error", "panicked at", "panic: ",
)  # fmt: skip
"""Every fatal line holds one of these, so a quick search for them can rule out a large piece of a log."""
_WHOLE_PATTERNS = {
    "watchdog timeout": r"watchdog timeout(?!.*soft=True)",
    "Shard ": r"Shard \d+ crashed",
    "what():": r"what\(\): +[^:(]{1,60}",
    "panic: ": r"^panic: ",
}
FATAL_LINE = re.compile("|".join(_WHOLE_PATTERNS.get(phrase, re.escape(phrase)) for phrase in FATAL_PHRASES))
SURVIVED = "Failed to advance FSM"
"""vLLM 0.26 and 0.28 log this for a draft token that a grammar rules out, and go on."""
NO_DEATH = (SURVIVED, "grammar rejected tokens")
"""These are about one request, so they are never the cause of a crash."""
_DEAD_ENGINE = re.compile(r"(?i)\b(engine|worker|backend)\b.{0,30}\b(dead|died|crashed)")


def sounds_fatal(message: str) -> bool:
    """Whether a server's message says that its engine is gone."""
    is_fatal = any(phrase[0] not in NO_DEATH for phrase in FATAL_LINE.finditer(message))
    return is_fatal or bool(_DEAD_ENGINE.search(message))
