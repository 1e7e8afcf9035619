"""How a file that is one JSON object holds its records, judged by an outline of its members."""

import re
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from batchfeed.formats.json.scanner import Scanner
from batchfeed.schema.queue import MAX_COMPONENTS

Layout = Literal["record", "envelope", "split", "columns", "keyed"]

ENVELOPES = ("data", "records", "rows", "items", "examples", "results")

_KINDS = {int: "number", float: "number", bool: "bool", str: "text", list: "array", dict: "object", type(None): "null"}
_ROW_LABEL = re.compile(r"-?\d+")
# These set an example's id apart from a column's name, which may end in a small number too.
_SURELY_AN_ID = re.compile(r"\d{3}|\A\d+\Z|/|\.(jpe?g|png|wav|flac|mp[34])\Z")


@dataclass
class Member:
    """What one of the object's values is like. The other fields are about its items, if it is an array or object."""

    offset: int
    kind: str = ""
    count: int = 0
    item_kinds: set[str] = field(default_factory=set)  # Null is left out.
    first_keys: set[str] = field(default_factory=set)
    keys_checksum: int = 0
    has_row_numbers: bool = True  # Whether all its keys are numbers, or all its items are integers.

    def read(self, scanner: Scanner) -> None:
        if (start := scanner.peek()) not in ("{", "["):
            self.kind = _KINDS[type(scanner.value())]
            return
        self.kind = "object" if start == "{" else "array"
        for key, item in scanner.entries():
            self.count += 1
            self.item_kinds.add(_KINDS[type(item)])
            self.has_row_numbers &= type(item) is int if key is None else bool(_ROW_LABEL.fullmatch(key))
            if key is not None:
                self.keys_checksum = zlib.crc32(ascii(key).encode(), self.keys_checksum)
                if self.count <= 32:
                    self.first_keys.add(key)
        self.item_kinds.discard("null")

    @property
    def holds_objects(self) -> bool:
        return self.kind == "array" and "object" in self.item_kinds


def outline(scanner: Scanner) -> dict[str, Member]:
    """The object's members. It stops once there are too many for columns, since it can then only be keyed."""
    members: dict[str, Member] = {}
    for key in scanner.enter():
        members[str(key)] = member = Member(scanner.offset())
        member.read(scanner)
        if len(members) > MAX_COMPONENTS:
            break
    return members


def envelope_key(members: Mapping[str, Member]) -> str | None:
    lists = [key for key, member in members.items() if member.holds_objects]
    return lists[0] if len(lists) == 1 and (len(members) == 1 or lists[0] in ENVELOPES) else None


def layout_of(members: Mapping[str, Member], components: Mapping[str, Any] | None) -> Layout:
    """`components` are the shapes of a queue that exists. It may show that the object is meant as one record."""
    if len(members) > MAX_COMPONENTS:
        return "keyed"
    if envelope_key(members) is not None:
        return "envelope"
    if not members or (components and _is_one_record_of(members, components)):
        return "record"
    values = list(members.values())
    kinds = {member.kind for member in values} - {"null"}
    if members.keys() - {"index"} == {"columns", "data"} and kinds == {"array"} and members["data"].item_kinds <= kinds:
        return "split"
    if _are_columns(members, kinds):
        return "columns"
    if len(kinds) != 1:
        return "record"
    if components and "key" in components and "key" not in members:
        return "keyed"
    share_fields = 2 * sum(bool(member.first_keys & values[0].first_keys) for member in values) > len(values)
    are_ids = all(re.search(r"\d", key) or _SURELY_AN_ID.search(key) for key in members)
    is_keyed = (share_fields or are_ids) if len(values) > 1 else kinds == {"object"} and _are_surely_ids(members)
    return "keyed" if is_keyed else "record"


def _are_surely_ids(keys: Iterable[str]) -> bool:
    return all(map(_SURELY_AN_ID.search, keys))


def _are_columns(members: Mapping[str, Member], kinds: set[str]) -> bool:
    values = list(members.values())
    if len({(member.kind, member.count, member.keys_checksum) for member in values}) > 1 or not values[0].count:
        return False
    if kinds == {"array"}:
        # Lists of objects are more likely splits of one size, and lists under ids the values of examples.
        return not all(member.holds_objects for member in values) and not _are_surely_ids(members)
    # pandas' default has an object for each column, and orient="index" one for each row. They differ in where the
    # ids are, or else in that only a column has one type.
    first = values[0]
    if first.has_row_numbers or _are_surely_ids(first.first_keys) or first.count > MAX_COMPONENTS:
        return not _are_surely_ids(members) or (all(map(str.isdecimal, members)) and first.count >= len(members))
    item_kinds = {frozenset(member.item_kinds) for member in values} - {frozenset()}
    are_typed = len(item_kinds) > 1 and all(len(each) == 1 for each in item_kinds) and first.count > 1
    are_numbered = first.count > len(members) and all(re.search(r"\d", key) for key in first.first_keys)
    return are_typed or (are_numbered and not any(re.search(r"\d", key) for key in members))


def _is_one_record_of(members: Mapping[str, Member], components: Mapping[str, Any]) -> bool:
    """Whether a component takes a member's field, or all of its items as one list."""
    return any(
        any(f"{key}.{name}" in components for name in member.first_keys)
        or (member.kind == "array" and bool(components.get(key)) and member.item_kinds not in (set(), {"array"}))
        for key, member in members.items()
    )
