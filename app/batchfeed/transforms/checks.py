"""What is refused beforehand, so that a pipeline cannot fail on records that a queue has taken."""

from collections.abc import Sequence
from importlib.util import find_spec

from batchfeed.errors import InvalidArgument
from batchfeed.records.records import Records, refusal
from batchfeed.schema.component import Form
from batchfeed.schema.steps import Custom, Step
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


def check_runnable(forms: Sequence[Form], training: bool, fitting_only: bool = False) -> None:
    """Refuse pipelines that this process lacks a function or a library for. Nothing is loaded."""
    for form in forms:
        if (pipeline := form.pipeline) is None:
            continue
        for step, *_ in pipeline.before_fitted if fitting_only else pipeline.stages(training):
            if isinstance(step, Custom) and step.function is None:
                raise custom.absent(step, form.name)
            _check_library(step)


def check_libraries(forms: Sequence[Form]) -> None:
    for form in forms:
        for stage in form.pipeline.stages(training=True) if form.pipeline else ():
            _check_library(stage.step)


def _check_library(step: Step) -> None:
    if step.library and find_spec(step.library.partition(".")[0]) is None:
        images.library(step.library)


def has_custom(forms: Sequence[Form], training: bool) -> bool:
    return any(form.pipeline.custom(training) for form in forms if form.pipeline)
