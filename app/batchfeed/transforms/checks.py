"""What is refused beforehand, so that a pipeline cannot fail on records that a queue has taken."""

from collections.abc import Sequence
from importlib.util import find_spec

from batchfeed.errors import InvalidArgument
from batchfeed.records.records import Records, refusal
from batchfeed.schema.component import Form
from batchfeed.schema.steps import Custom
from batchfeed.transforms import custom, images
from batchfeed.transforms.run import shapes_of


def check_records(records: Records) -> None:
    """Refuse records among which is one that its component's steps cannot take."""
    for column in records.columns:
        form, pipeline = column.form, column.form.pipeline
        if pipeline is None:
            continue
        shapes, which = shapes_of(column)
        for number, shape in enumerate(shapes if form.variable_axes else ()):
            try:
                pipeline.check_shape(shape)
            except InvalidArgument as error:
                raise refusal(error, form, int((which == number).argmax())) from None
        if not pipeline.converts:
            continue
        try:
            pipeline.check_values(column.elements())
        except InvalidArgument:
            for record, value in enumerate(column.arrays()):
                try:
                    pipeline.check_values(value)
                except InvalidArgument as error:
                    raise refusal(error, form, record) from None


def check_runnable(forms: Sequence[Form], training: bool) -> None:
    """Refuse pipelines that this process lacks a function or a library for. Nothing is loaded."""
    for form in forms:
        for step, _, _ in form.pipeline.stages(training) if form.pipeline else ():
            if isinstance(step, Custom) and step.function is None:
                raise custom.absent(step, form.name)
            if step.library and find_spec(step.library.partition(".")[0]) is None:
                images.library(step.library)


def has_custom(forms: Sequence[Form], training: bool) -> bool:
    return any(form.pipeline.custom(training) for form in forms if form.pipeline)
