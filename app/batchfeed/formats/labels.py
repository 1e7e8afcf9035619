"""Labels that use -100 for "no label" pad with it, since 0 is a real class."""

from collections.abc import Callable, Collection, Iterable, Sequence

from batchfeed.formats.data_file import DataFile
from batchfeed.formats.table_records import setting_for
from batchfeed.formats.tables import IGNORE_INDEX, flag
from batchfeed.records.records import Records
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
            values = records.columns[index].elements()
            if (values == IGNORE_INDEX).any():
                found.add(index)
            if not _is_named_labels(components[index]) and ((values < 0) & (values != IGNORE_INDEX)).any():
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
    for component, column in zip(components, records.columns, strict=True):
        is_at_risk = _is_named_labels(component) and _may_be_labels(component, file.options)
        if is_at_risk and (column.elements() == IGNORE_INDEX).any():
            right, allow = (flag("--pad", component.name, value) for value in ("-100", "0"))
            cause = (
                f"column {brief(component.name)} holds -100, but the queue pads it with 0, a real class. To pad with "
                f"-100, delete the queue and pass {right}; to go on with 0, pass {allow}"
            )
            if file.inferred:
                raise file.refusal(cause)
            file.on_note(cause)


def _is_named_labels(component: Component) -> bool:
    return "label" in component.name.lower()


def _may_be_labels(component: Component, options: FileOptions) -> bool:
    is_signed = component.dtype.startswith("int") or ("float" in component.dtype and _is_named_labels(component))
    is_free = not component.pad_value and setting_for(component.name, options.pad) is None
    return is_signed and is_free and VARIABLE in (component.shape or ())
