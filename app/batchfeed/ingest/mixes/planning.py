"""Checks a mix against its inputs, and works out the spec of its queue."""

from collections.abc import Mapping, Sequence

from batchfeed.engine.queue import QueueService
from batchfeed.errors import InvalidArgument
from batchfeed.schema.base import brief
from batchfeed.schema.component import Component
from batchfeed.schema.mix import DEFAULT_CAPACITY, MixSpec
from batchfeed.schema.queue import QueueSpec, TensorFlowComponents

_NOT_TO_BE_GIVEN = {"components", "features", "sequence_features", "producers", *TensorFlowComponents.model_fields}


def check_no_cycle(name: str, spec: MixSpec, others: Mapping[str, MixSpec]) -> None:
    paths, seen = [[each.queue] for each in spec.inputs], set[str]()
    while paths:
        if (last := (path := paths.pop())[-1]) == name:
            raise InvalidArgument(f"mix {name!r} would feed itself: {' <- '.join([name, *path])}")
        if last in others and last not in seen:
            seen.add(last)
            paths += [[*path, each.queue] for each in others[last].inputs]


async def check_lasting(queue: QueueService) -> None:
    """A mix makes no call on its inputs while its queue is full, so a lease would run out."""
    info = await queue.info()
    if any(each.id == queue.subscription and each.spec.lease for each in info.subscriptions):
        raise InvalidArgument(f"subscription {queue.subscription!r} has a lease; give a mix a named one that has none")


def queue_spec_of(spec: MixSpec, inputs: Sequence[QueueService]) -> QueueSpec:
    first = inputs[0].identity
    for other in (each.identity for each in inputs[1:]):
        if difference := _difference(first.spec.components, other.spec.components):
            raise InvalidArgument(f"the components of input {other.name!r} differ from {first.name!r}'s: {difference}")
    variable = [each.name for each in inputs[0].components if each.variable_axes and each.shape is not None]
    if spec.by is not None and spec.by not in variable:
        raise InvalidArgument(
            f"by={brief(spec.by)} is not a component of variable length; the inputs have {brief(variable)}. "
            "Leave it out to count records"
        )
    if given := sorted(_NOT_TO_BE_GIVEN & spec.queue_spec.keys()):
        raise InvalidArgument(
            f"{given[0]} cannot be given: a mix's queue has the components of its inputs, and is closed by the mix"
        )
    if spec.queue_spec.get("pacing") is not None:
        raise InvalidArgument("a mix gives single records, so its queue cannot have pacing")
    components = list(first.spec.components)
    if spec.tag is not None:
        if any(each.name == spec.tag for each in components):
            raise InvalidArgument(f"tag={spec.tag!r} is the name of a component that the inputs have; choose another")
        components.append(Component(spec.tag, "int32"))
    fields = {**spec.queue_spec, "components": components}
    if "capacity" not in fields:
        stated = QueueSpec.parse(fields)
        fields["capacity"] = max(DEFAULT_CAPACITY + stated.stated_floor, stated.fit_records)
    return QueueSpec.parse(fields)


def _difference(wanted: Sequence[Component], found: Sequence[Component]) -> str | None:
    if (names := [each.name for each in found]) != (wanted_names := [each.name for each in wanted]):
        lacks, adds = sorted({*wanted_names} - {*names}), sorted({*names} - {*wanted_names})
        how = [f"it {verb} {brief(some)}" for verb, some in (("lacks", lacks), ("also has", adds)) if some]
        return ", and ".join(how) or f"their order is {brief(names)}, not {brief(wanted_names)}"
    for ours, theirs in zip(wanted, found, strict=True):
        if differences := theirs.differences(ours):
            return f"in {ours.name!r}, {'; '.join(differences.values())}"
    return None
