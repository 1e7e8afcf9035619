"""How people write numbers. The patterns mean the same to Python and to Arrow."""

import re
from collections.abc import Sequence

SPACES = "\u00a0\u202f"
MINUS = "\u2212"
# In place of a column's decimal mark when no cell shows it. UNSEEN assumes a point, and AMBIGUOUS assumes nothing.
UNSEEN, AMBIGUOUS = "unseen", "ambiguous"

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
# A number such as 1.234, whose point groups thousands in some countries and marks decimals in others.
AMBIGUOUS_POINT = rf"{_SIGN}[1-9]\d{{0,2}}\.\d{{3}}"

_MAX_NUMBER_LENGTH = 60


def _shows(cell: str, mark: str) -> bool:
    """Whether the cell is a number with this decimal mark, and would be none with the other."""
    if mark not in cell or len(cell) >= _MAX_NUMBER_LENGTH:
        return False
    return [each for each, pattern in NUMBER.items() if re.fullmatch(pattern, cell, re.ASCII)] == [mark]


def decimal_marks(columns: Sequence[Sequence[str]], delimiter: str, given: str | None) -> list[str]:
    """Each column's decimal mark. Only a file with semicolons may have commas: in others, 2,5 may be two labels."""
    if given is not None:
        return [given] * len(columns)
    marks = ".," if delimiter == ";" else "."
    shown = [{mark for mark in marks if any(_shows(cell, mark) for cell in cells)} for cells in columns]
    if delimiter != ";":
        return ["." if own else UNSEEN for own in shown]
    everywhere = set[str]().union(*shown)
    return [min(own or everywhere) if len(own or everywhere) == 1 else AMBIGUOUS for own in shown]
