"""What a run did and did not test."""

from msgspec import Struct

from loadchaos.data.codes import Code


class Check(Struct, frozen=True):
    """One thing that loadchaos holds a server to."""

    name: str
    """What is checked, as a short sentence that an on-call engineer can read. It is unique and stable."""
    code: Code
    why_not: str
    """The usual reason why a run does not test it, with what the user can do about that."""


class Coverage(Struct, omit_defaults=True):
    """One entry of `coverage` in summary.json."""

    check: str
    code: Code
    judged: int
    """How often the check could have failed."""
    why: str = ""
    """Why it never could; given exactly when `judged` is 0."""
    note: str = ""
    """How sensitive the check was, where that varies."""

    @property
    def sentence(self) -> str:
        if not self.judged:
            return f"{self.check}: {self.why}"
        if self.note:
            return f"{self.check}: {self.judged:,} ({self.note})"
        return f"{self.check}: {self.judged:,}"


class Uncounted(Struct):
    """Something that a run did or did not test, of which it has only a sentence and no count."""

    text: str
    was_tested: bool
