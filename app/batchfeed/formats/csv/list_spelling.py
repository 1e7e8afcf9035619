"""Lists in a cell of text, as JSON, Python or NumPy prints them."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

_STRING = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_TOKEN = re.compile(rf"{_STRING}|[][()]|[^][()\s,]+")
_ESCAPES = re.compile(r"""(?:[^\\]|\\['"\\nrtxuU])*+""")
_WORDS = {"True": "true", "False": "false", "None": "null", "nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}
_TUPLES = {"(": "[", ")": "]"}
_BARE_POINT = re.compile(r"(?<=\d)\.(?!\d)")
# Matches an item left out, or commas in only some gaps, as in [1,5 2,5], where they are decimal marks.
_ODD_COMMAS = re.compile(r"[\[,]\s*,|[^\s,\[]\s+[^\s,\]]")
# NumPy prints a long array with most of its items left out.
_ELLIPSIS = re.compile(r"(?<=[\s,])\.\.\.(?=[\s,\]]),?")


def without_ellipsis(cell: str) -> list[Any] | None:
    """The items that are left of a list that was shortened with "...". None if the cell is anything else."""
    if "..." not in cell or not cell.startswith("[") or isinstance(as_list(cell), list):
        return None
    items = as_list(re.sub(r",\s*\]", "]", _ELLIPSIS.sub("", cell)))
    return items if isinstance(items, list) and items else None


def as_list(cell: str) -> Any:
    """The list that the cell holds, or the cell itself if it cannot be parsed."""
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    with suppress(ValueError, SyntaxError, RecursionError):
        if "," not in (bare := re.sub(_STRING, "s", cell)) or not _ODD_COMMAS.search(bare):
            items = ",".join(map(_as_json, _TOKEN.findall(cell)))
            return json.loads(re.sub(rf"({_STRING})|(?<=\[),|,(?=\])", r"\1", items))
    return cell


def json_spelling(cell: str) -> str:
    """The cell as JSON if it holds a list in another spelling, and else as it is."""
    with suppress(ValueError, RecursionError):
        json.loads(cell)
        return cell
    with suppress(ValueError, RecursionError):
        if cell.lstrip().startswith("[") and isinstance(value := as_list(cell), list):
            return json.dumps(value, ensure_ascii=False)
    return cell


def _as_json(token: str) -> str:
    if token[0] not in "'\"":
        return _WORDS.get(token) or _TUPLES.get(token) or _BARE_POINT.sub(".0", token)
    # `literal_eval` would only warn of an unknown escape, so the escapes are checked first.
    if not (re.fullmatch(_STRING, token) and _ESCAPES.fullmatch(token)):
        raise ValueError(token)
    return json.dumps(ast.literal_eval(token))
