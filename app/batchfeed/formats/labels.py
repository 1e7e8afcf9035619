"""Labels that use -100 for "no label" pad with it, since 0 is a real class."""

from collections.abc import Callable, Collection, Iterable, Sequence

from batchfeed.formats.data_file import DataFile
from batchfeed.formats.table_records import setting_for
from batchfeed.formats.tables import IGNORE_INDEX, flag
from batchfeed.records.records import Column, Records
from batchfeed.schema.base import brief
from batchfeed.schema.component import Component
from batchfeed.schema.shapes import VARIABLE
from batchfeed.schema.source import FileOptions


def with_label_pads(
    components: Sequence[Component],
    names: Collection[str],
    runs: Iterable[Records],
    options: FileOptions,
    on_note: Callable[[str], None],
) -> list[Component]:
    """Among `names`, labels are lists with -100 that are named so, or are integers with no other negative value."""
    unsure = {index for index, each in enumerate(components) if each.name in names and _may_be_labels(each, options)}
    found = set()
    for records in runs if unsure else ():
        for index in list(unsure):
            has_ignored, may_be_labels = _evidence(components[index], records.columns[index])
            if has_ignored:
                found.add(index)
            if not may_be_labels:
                unsure.remove(index)
        if all(index in found and _is_named_labels(components[index]) for index in unsure):
            break
    result = list(components)
    for index in sorted(found & unsure):
        name = components[index].name
        result[index] = Component.parse(components[index].model_dump() | {"pad_value": IGNORE_INDEX})
        on_note(f"column {brief(name)} holds -100, so it pads with that; {flag('--pad', name, '0')} pads with 0")
    return result


def check_label_pads(file: DataFile, components: Sequence[Component], records: Records) -> None:
    """Only a name is proof enough for an error, since the survey may have seen other negative values."""
    for component, column in zip(components, records.columns, strict=True):
        if _may_be_labels(component, file.options) and all(_evidence(component, column)):
            right, allow = (flag("--pad", component.name, value) for value in ("-100", "0"))
            cause = (
                f"column {brief(component.name)} holds -100, but the queue pads it with 0, a real class. To pad with "
                f"-100, delete the queue and pass {right}; to go on with 0, pass {allow}"
            )
            if file.inferred and _is_named_labels(component):
                raise file.refusal(cause)
            file.on_note(cause)


def _evidence(component: Component, column: Column) -> tuple[bool, bool]:
    """Whether the values hold -100, and whether they could be labels."""
    negative = (values := column.elements())[values < 0]
    is_ignored = negative == IGNORE_INDEX
    return bool(is_ignored.any()), _is_named_labels(component) or bool(is_ignored.all())


def _is_named_labels(component: Component) -> bool:
    return "label" in component.name.lower()


def _may_be_labels(component: Component, options: FileOptions) -> bool:
    is_signed = component.dtype.startswith("int") or ("float" in component.dtype and _is_named_labels(component))
    is_free = not component.pad_value and setting_for(component.name, options.pad) is None
    return is_signed and is_free and VARIABLE in (component.shape or ())
