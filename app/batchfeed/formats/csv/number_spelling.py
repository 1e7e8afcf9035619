"""How people write numbers. The patterns mean the same to Python and to Arrow."""

import re
from collections.abc import Sequence

SPACES = "\u00a0\u202f"
MINUS = "\u2212"
# What a column's decimal mark is when nothing shows it: a point will be one, or even that is in doubt.
UNSEEN, DOUBTFUL = "unseen", "doubtful"

MISSING = r"(?i:|n/?a|null|none|<na>|\\N|\?|-|#[a-z/0]+[!?]?)"
NON_FINITE_WORD = r"(?i:[+-]?(?:nan|inf|infinity))"

_SIGN = f"[+{MINUS}-]?"


def _plain(mark: str) -> str:
    return rf"{_SIGN}(?:\d+(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][+-]?\d+)?"


def _grouped(mark: str) -> str:
    groups = f"[{SPACES}{',' if mark == '.' else '.'}]"
    return rf"{_SIGN}[1-9]\d{{0,2}}(?:{groups}\d{{3}})+(?:[{mark}]\d+)?"


NUMBER = {mark: f"(?:{_plain(mark)}|{_grouped(mark)})" for mark in ".,"}
ANY_NUMBER = f"(?:{NUMBER['.']}|{NUMBER[',']})"
# Thousands to some people, and three decimals to others.
POINT_IN_DOUBT = rf"{_SIGN}[1-9]\d{{0,2}}\.\d{{3}}"

_MAX_NUMBER_LENGTH = 60


def _shows(cell: str, mark: str) -> bool:
    other = "," if mark == "." else "."
    return (
        mark in cell
        and len(cell) < _MAX_NUMBER_LENGTH
        and bool(re.fullmatch(NUMBER[mark], cell, re.ASCII))
        and not re.fullmatch(NUMBER[other], cell, re.ASCII)
    )


def decimal_marks(columns: Sequence[Sequence[str]], delimiter: str, told: str | None) -> list[str]:
    """Each column's decimal mark. A comma is believed only between semicolons: elsewhere 2,5 may be two labels."""
    if told is not None:
        return [told] * len(columns)
    marks = ".," if delimiter == ";" else "."
    shown = [{mark for mark in marks if any(_shows(cell, mark) for cell in cells)} for cells in columns]
    if delimiter != ";":
        return ["." if own else UNSEEN for own in shown]
    everywhere = set[str]().union(*shown)
    return [min(own or everywhere) if len(own or everywhere) == 1 else DOUBTFUL for own in shown]
