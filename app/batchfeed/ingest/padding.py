"""The pad values of a new queue. Labels that use -100 for "no label" pad with it, since 0 is a real class."""

from collections.abc import Callable, Iterable, Sequence

from batchfeed.formats.table_records import setting_for
from batchfeed.formats.tables import flag
from batchfeed.records.records import Records
from batchfeed.schema.base import brief
from batchfeed.schema.component import Component
from batchfeed.schema.shapes import VARIABLE
from batchfeed.schema.source import FileOptions

IGNORE_INDEX = -100  # PyTorch's losses leave out a target with this value.


def with_label_pads(
    components: Sequence[Component], sample: Iterable[Records], options: FileOptions, on_note: Callable[[str], None]
) -> list[Component]:
    """Labels are lists that hold -100, and are either named so or are integers with no other negative value."""
    unsure = {index for index, component in enumerate(components) if _may_be_labels(component, options)}
    found = set()
    for records in sample if unsure else ():
        for index in list(unsure):
            values = records.columns[index].elements()
            if (values == IGNORE_INDEX).any():
                found.add(index)
            if not _is_named_labels(components[index]) and ((values < 0) & (values != IGNORE_INDEX)).any():
                unsure.remove(index)
    result = list(components)
    for index in sorted(found & unsure):
        name = components[index].name
        result[index] = Component.parse(components[index].model_dump() | {"pad_value": IGNORE_INDEX})
        on_note(f"column {brief(name)} holds -100, so it pads with that; {flag('--pad', name, '0')} pads with 0")
    return result


def _is_named_labels(component: Component) -> bool:
    return "label" in component.name.lower()


def _may_be_labels(component: Component, options: FileOptions) -> bool:
    is_signed = component.dtype.startswith("int") or ("float" in component.dtype and _is_named_labels(component))
    is_free = not component.pad_value and setting_for(component.name, options.pad) is None
    return is_signed and is_free and VARIABLE in (component.shape or ())
