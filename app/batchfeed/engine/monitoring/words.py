"""Figures and users' text, as the verdicts spell them."""

_LONGEST_QUOTE = 600


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def is_or_are(count: int) -> str:
    return "is" if count == 1 else "are"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.0f} h"


def quoted(error: str) -> str:
    """Escaped, and whole unless it is very long. The details of a queue always have all of it."""
    return repr(error[:_LONGEST_QUOTE]) + "…" * (len(error) > _LONGEST_QUOTE)
