"""Fits the statistics that steps were not given, and checks those that come from elsewhere."""

import logging
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from batchfeed.errors import InvalidArgument
from batchfeed.records.records import Records, errors_at
from batchfeed.schema.base import brief
from batchfeed.schema.component import Components, ResolvedComponent
from batchfeed.schema.dtypes import Array
from batchfeed.schema.pipeline import Pipeline, Stage
from batchfeed.schema.steps import EPSILON, ZcaWhitening, finite_numbers
from batchfeed.transforms.run import Constants, Statistics, run_stages

_log = logging.getLogger("batchfeed")

Fitted = dict[str, dict[str, Array]]


def needs_fitting(components: Components) -> bool:
    return any(component.pipeline.fitted for component in components if component.pipeline)


def unfitted_error(queue: str) -> InvalidArgument:
    return InvalidArgument(
        f"queue {queue!r} has no statistics yet, and training=false never fits them: give it those of the training "
        "queue with set_statistics (PUT .../statistics), or fit its own first"
    )


def fit(records: Records, key: str) -> Fitted:
    """Fit each step's statistic on the values that reach the step in training. NaN and infinity are left out."""
    assert records.ids is not None
    fitted: Fitted = {}
    for column in records.columns:
        if (pipeline := column.component.pipeline) is None:
            continue
        for stage in pipeline.fitted:
            batches = (group.values for group in run_stages(column, records.ids, True, Constants(key, fitted), stage))
            shape = pipeline.fitted_shape(stage)
            with np.errstate(all="ignore"):
                if isinstance(stage.step, ZcaWhitening):
                    value = _whitening(batches, shape[0], stage.step.epsilon)
                    _warn_if_too_few(column.component, stage.step, len(records), shape[0])
                else:
                    mean, std = _moments(batches, shape)
                    value = mean if stage.step.statistic == "mean" else std
                value = np.nan_to_num(value.astype(_dtype_of(pipeline, stage)))
            fitted.setdefault(column.component.name, {})[str(stage.statistic)] = np.asarray(value)
    return fitted


def _warn_if_too_few(component: ResolvedComponent, step: ZcaWhitening, count: int, features: int) -> None:
    if count < features and step.epsilon <= EPSILON:
        _log.warning(
            "zca_whitening of component %r was fitted on %d records of %d values, so it multiplies what is new in "
            "other records by %.0f; fit on more records than that (fit_records), or raise epsilon, to 0.1 or so",
            *(component.name, count, features, step.epsilon**-0.5),
        )


def _dtype_of(pipeline: Pipeline, stage: Stage) -> str:
    return stage.step.output(pipeline.outcome(True, before=stage).tensor).dtype


def _moments(batches: Iterable[Array], shape: tuple[int, ...]) -> tuple[Array, Array]:
    """The mean and the population's deviation; 0 and 1 where there is no value. Batches are merged as by Chan et al."""
    count, mean, squares = np.zeros((3, math.prod(shape)))
    for batch in batches:
        values = batch.reshape(-1, len(mean)).T.astype(np.float64, order="C")
        finite = np.isfinite(values)
        added = finite.sum(axis=1)
        own_mean = values.sum(axis=1, where=finite) / np.maximum(added, 1)
        shift, share = own_mean - mean, added / np.maximum(count + added, 1)
        squares += np.square(values - own_mean[:, None]).sum(axis=1, where=finite) + shift**2 * count * share
        mean += shift * share
        count += added
    return mean.reshape(shape), np.where(count > 0, np.sqrt(squares / count), 1).reshape(shape)


def _whitening(batches: Iterable[Array], features: int, epsilon: float) -> Array:
    moments, count = np.zeros((features, features)), 0
    for batch in batches:
        flat = batch.reshape(len(batch), features).astype(np.float64)
        # The factor also leaves out records that are so large that the sum over all records could overflow.
        flat = flat[np.isfinite(np.square(flat).sum(axis=1) * 2**31)]
        moments += flat.T @ flat
        count += len(flat)
    if not count:
        return np.eye(features)
    variances, axes = np.linalg.eigh(moments / count)
    return np.asarray((axes / np.sqrt(np.maximum(variances, 0) + epsilon)) @ axes.T)


def checked(components: Components, given: Any) -> Fitted:
    """Check and convert a caller's statistics, which must be exactly those that would otherwise be fitted."""
    pipelines = {each.name: (each, each.pipeline) for each in components if each.pipeline and each.pipeline.fitted}
    wanted = {name: {stage.statistic for stage in pipeline.fitted} for name, (_, pipeline) in pipelines.items()}
    is_nested = isinstance(given, Mapping) and all(isinstance(own, Mapping) for own in given.values())
    if not is_nested or {name: set(own) for name, own in given.items()} != wanted:
        names = {name: sorted(map(str, own)) for name, own in wanted.items()}
        got = {name: list(own) for name, own in given.items()} if is_nested else given
        raise InvalidArgument(f"expected statistics by component and name, namely {names}; got {brief(got)}")
    statistics: Fitted = {name: {} for name in pipelines}
    for name, (component, pipeline) in pipelines.items():
        for stage in pipeline.fitted:
            with errors_at(component), np.errstate(over="ignore"):
                value = finite_numbers(given[name][stage.statistic]).astype(_dtype_of(pipeline, stage))
                for training in (True, False):
                    stage.step.check_statistic(finite_numbers(value), pipeline.outcome(training, before=stage).tensor)
            statistics[name][str(stage.statistic)] = value
    return statistics


def are_equal(ours: Statistics, theirs: Statistics) -> bool:
    return all(np.array_equal(value, theirs[name][key]) for name, own in ours.items() for key, value in own.items())
