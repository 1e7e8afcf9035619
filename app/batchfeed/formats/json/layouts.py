"""How a file that is one JSON object holds its records, judged by an outline of its members."""

import re
import zlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from batchfeed.formats.data_file import DataFile
from batchfeed.formats.json.scanner import Scanner
from batchfeed.schema.queue import MAX_COMPONENTS

Layout = Literal["record", "envelope", "split", "columns", "keyed"]

ENVELOPES = ("data", "records", "rows", "items", "examples", "results")

_KINDS = {int: "number", float: "number", bool: "bool", str: "text", list: "array", dict: "object", type(None): "null"}
_ROW_LABEL = re.compile(r"-?\d+")
# These set an example's id apart from a column's name, which may end in a small number too.
_SURELY_AN_ID = re.compile(r"\d{3}|\A\d+\Z|/|\.(jpe?g|png|wav|flac|mp[34])\Z")
_MANY = 32  # Few tables have more columns than this that are all of one type and have words for names.
_LONGEST_VECTOR = 4096


@dataclass
class Member:
    """What one of the object's values is like. The other fields are about its items, if it is an array or object."""

    offset: int
    kind: str = ""
    count: int = 0
    item_kinds: set[str] = field(default_factory=set)  # Null is left out.
    first_keys: set[str] = field(default_factory=set)
    keys_checksum: int = 0
    has_row_numbers: bool = True  # Whether all its keys are numbers.
    counts_from_zero: bool = True  # Whether its keys or items are 0, 1, 2 and so on, and so say nothing of their rows.

    def read(self, scanner: Scanner) -> None:
        if (start := scanner.peek()) not in ("{", "["):
            self.kind = _KINDS[type(scanner.value())]
            return
        self.kind = "object" if start == "{" else "array"
        for key, item in scanner.entries():
            self.counts_from_zero &= item == self.count if key is None else key == str(self.count)
            self.count += 1
            self.item_kinds.add(_KINDS[type(item)])
            if key is not None:
                self.has_row_numbers &= bool(_ROW_LABEL.fullmatch(key))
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


def layout_of(file: DataFile, members: Mapping[str, Member]) -> Layout:
    """By `--layout`, else by the names that a queue has, else by what the object looks like."""
    values, given = list(members.values()), file.options.layout
    kinds = {member.kind for member in values} - {"null"}
    if len(members) <= MAX_COMPONENTS and envelope_key(members) is not None and not given:
        return "envelope"
    is_split = members.keys() - {"index"} == {"columns", "data"} and kinds == {"array"}
    if is_split and members["data"].item_kinds <= kinds and not _is_one_record_of(members, file.components or {}):
        return "split"
    fitting: list[Layout] = ["keyed"] if len(kinds) == 1 or given == "keyed" or len(members) > MAX_COMPONENTS else []
    if len(members) <= MAX_COMPONENTS:
        are_even = len({(member.kind, member.count, member.keys_checksum) for member in values}) == 1
        fitting += ["record", "columns"] if are_even and values[0].count else ["record"]
    if given and given not in fitting:
        raise file.refusal(f"its members are not up to {MAX_COMPONENTS} columns of one length, as --layout says")
    layout = given or (fitting[0] if len(fitting) == 1 else None)
    layout = layout or _by_queue(members, file.components or {}, fitting) or _by_looks(file, members, fitting)
    file.layouts = (layout, *fitting) if members else ()
    return layout


def _by_queue(members: Mapping[str, Member], components: Mapping[str, Any], fitting: list[Layout]) -> Layout | None:
    """The layout that gives more of the queue's components. So all the files of a load are read alike."""

    def count_among(names: Collection[str]) -> int:
        return sum(name != "key" and (name in names or name.partition(".")[0] in names) for name in components)

    fields = {name for member in members.values() for name in member.first_keys or ["value"]}
    as_members, as_fields = count_among(members), count_among(fields)
    if "key" in components and "keyed" in fitting and as_fields >= as_members:
        return "keyed" if as_fields > as_members or ("key" not in members and not as_fields) else None
    if _is_one_record_of(members, components):
        return "record"
    if as_members <= as_fields:
        return None
    return "columns" if "columns" in fitting and not _are_splits(members) else "record"


def _are_splits(members: Mapping[str, Member]) -> bool:
    """Lists of objects are more likely splits of one size than columns."""
    return all(member.holds_objects for member in members.values())


def _by_looks(file: DataFile, members: Mapping[str, Member], fitting: list[Layout]) -> Layout:
    values = list(members.values())
    if "columns" in fitting and _are_vectors(members):
        if values[0].count <= len(members):
            return "keyed"
        raise file.refusal(
            f"its {len(members)} lists of {values[0].count} numbers may be records or columns; pass --layout keyed "
            "for a record of each list, or --layout columns for a component of each"
        )
    if "columns" in fitting and _are_columns(members):
        return "columns"
    share_fields = 2 * sum(bool(member.first_keys & values[0].first_keys) for member in values) > len(values)
    are_ids = all(re.search(r"\d", key) or _SURELY_AN_ID.search(key) for key in members)
    is_keyed = (share_fields or are_ids) if len(values) > 1 else values[0].kind == "object" and _are_surely_ids(members)
    return "keyed" if is_keyed else "record"


def _are_vectors(members: Mapping[str, Member]) -> bool:
    """Whether the object may give a vector for each of many words. Many columns of numbers are mostly numbered."""
    are_words = 2 * sum(bool(re.search(r"\d", key)) for key in members) < len(members) > _MANY
    return are_words and all(
        (member.kind, member.item_kinds) == ("array", {"number"}) and member.count <= _LONGEST_VECTOR
        for member in members.values()
    )


def _are_surely_ids(keys: Iterable[str]) -> bool:
    return all(map(_SURELY_AN_ID.search, keys))


def _are_columns(members: Mapping[str, Member]) -> bool:
    values = list(members.values())
    if values[0].kind == "array":
        return not _are_splits(members) and not _are_surely_ids(members)
    # pandas' default has an object for each column, and orient="index" one for each row. They differ in where the
    # ids are, or else in that only a column has one type, and that a table has more rows than columns.
    first = values[0]
    if first.has_row_numbers or _are_surely_ids(first.first_keys) or first.count > MAX_COMPONENTS:
        return not _are_surely_ids(members) or (all(map(str.isdecimal, members)) and first.count >= len(members))
    item_kinds = {frozenset(member.item_kinds) for member in values} - {frozenset()}
    have_one_type = all(len(each) == 1 for each in item_kinds)
    are_typed = have_one_type and len(item_kinds) > 1 and first.count > 1
    are_numbered = first.count > len(members) and all(re.search(r"\d", key) for key in first.first_keys)
    are_long = have_one_type and first.count > (2 * len(members) if len(members) > 1 else _MANY)
    are_named = not all(re.search(r"\d", key) for key in members) or first.count > _MANY
    return are_typed or ((are_numbered or are_long) and are_named)


def _is_one_record_of(members: Mapping[str, Member], components: Mapping[str, Any]) -> bool:
    """Whether a component takes a member's field, or all of its items as one list."""
    return any(
        any(f"{key}.{name}" in components for name in member.first_keys)
        or (member.kind == "array" and bool(components.get(key)) and member.item_kinds not in (set(), {"array"}))
        for key, member in members.items()
    )
