"""What is particular to QueueDataModule: validation, and the many moments at which Lightning may save."""

import pickle
from pathlib import Path

import pytest

from batchfeed.errors import InvalidArgument
from tests.support.frameworks import needs_frameworks, run

pytestmark = [needs_frameworks, pytest.mark.timeout(300)]


def fit(queue, arguments, resume=None, **options):
    from batchfeed.lightning import QueueDataModule
    from tests.support.adapters import Module, lightning_trainer

    module, trainer = Module(), lightning_trainer(**arguments)
    data = QueueDataModule(queue, **{"batch_size": 2, "consumer": "job"} | options)
    trainer.fit(module, datamodule=data, ckpt_path=resume)
    return module, trainer, data


def validates(queue, held_out, sanity_steps, options):
    module, trainer, data = fit(queue, {"max_epochs": 2, "num_sanity_val_steps": sanity_steps}, val=held_out, **options)
    trainer.validate(module, datamodule=data, ckpt_path="best", verbose=False)
    return module.evaluated[bool(sanity_steps) :], trainer.callback_metrics["id"].item()


@pytest.mark.parametrize(("processes", "sanity_steps", "options"), [(1, 0, {}), (2, 2, {}), (2, 1, {"pack_to": 8})])
def test_every_validation_sees_every_record_and_no_filler(texts, tmp_path, processes, sanity_steps, options):
    queues = texts(16, keep=True), texts(13, "held-out", keep=True)
    results = run(validates, *queues, sanity_steps, options, folder=tmp_path, processes=processes)
    rounds = [sorted(x for own in ranks for x in own) for ranks in zip(*(seen for seen, _ in results), strict=True)]
    assert rounds == [list(range(13))] * 3
    assert [mean for _, mean in results] == pytest.approx([6] * processes)


def test_a_rank_may_not_wait_for_ever_for_one_that_validates_nothing(texts, tmp_path):
    with pytest.raises(InvalidArgument, match="too small"):
        run(validates, texts(16), texts(1, "held-out", keep=True), 2, {}, folder=tmp_path, processes=2)


def predicts(queue):
    from batchfeed.lightning import QueueDataModule
    from tests.support.adapters import Module, lightning_trainer

    data = pickle.loads(pickle.dumps(QueueDataModule(predict=queue, batch_size=2)))  # As `ddp_spawn` does.
    batches = lightning_trainer().predict(Module(), datamodule=data)
    return [x for ids in batches for x in ids.tolist()]


def test_prediction_needs_no_training_queue(texts, tmp_path):
    assert run(predicts, texts(5, keep=True), folder=tmp_path, processes=2) == [[0, 1, 4], [2, 3]]


def resumes_from_everywhere(queue, limits):
    import lightning

    saved = []

    def save(self, trainer, *_):
        if not trainer.sanity_checking and trainer.current_epoch < 2:
            saved.append(f"{len(saved)}.ckpt")
            trainer.save_checkpoint(saved[-1])

    hooks = ["on_train_batch_end", "on_validation_end", "on_train_epoch_end"]
    saver = type("Saver", (lightning.Callback,), dict.fromkeys(hooks, save))()
    arguments = {"max_epochs": 2, "val_check_interval": 3, "saver": {"save_top_k": 0}, "limit_val_batches": 1} | limits
    results = [fit(queue, arguments | {"callbacks": [saver]}, val=queue)[0].model.trained()]
    return results + [fit(queue, arguments, path, val=queue)[0].model.trained() for path in reversed(saved)]


@pytest.mark.parametrize("limits", [{}, {"max_steps": 99}], ids=str)
def test_a_checkpoint_from_any_hook_holds_just_what_the_optimizer_has_taken(texts, tmp_path, limits):
    [results] = run(resumes_from_everywhere, texts(5, keep=True), limits, folder=tmp_path)
    assert results == [sorted([1, 2, 3, 4, 5] * 2)] * 11


def resumes_at_a_validation(queue, held_out, interval):
    arguments = {"max_epochs": 2, "val_check_interval": interval, "saver": {"save_top_k": -1}}
    fit(queue, arguments, val=held_out)
    module, *_ = fit(queue, arguments, "run/step=2.ckpt", val=held_out)
    return module.model.trained(), module.evaluated


@pytest.mark.parametrize(("count", "interval", "rounds"), [(16, 4, 3), (8, None, 1)], ids=["in an epoch", "at its end"])
def test_a_checkpoint_that_falls_on_a_validation_resumes(texts, tmp_path, count, interval, rounds):
    queues = texts(count, keep=True), texts(5, "held-out", keep=True)
    [(trained, evaluated)] = run(resumes_at_a_validation, *queues, interval, folder=tmp_path)
    assert trained == sorted([*range(1, count + 1)] * 2)
    assert evaluated == [list(range(5))] * rounds


def saves_under_the_logger(queue):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    from batchfeed.lightning import QueueDataModule
    from tests.support.adapters import QUIET_LIGHTNING, Module

    for _ in range(2):
        saver = ModelCheckpoint(every_n_train_steps=1, save_last=True)
        trainer = lightning.Trainer(callbacks=[saver], max_steps=1, **QUIET_LIGHTNING)
        trainer.fit(Module(), datamodule=QueueDataModule(queue, 2, consumer="job"), ckpt_path="last")


def test_a_restart_that_finds_no_last_checkpoint_is_told_of_the_loggers_folders(texts, tmp_path):
    with pytest.raises(InvalidArgument, match="miss 2 records.*dirpath, which is now .*version_1.*new version_N"):
        run(saves_under_the_logger, texts(8), folder=tmp_path)


def first_gradient(queue):
    module, *_ = fit(queue, {"accumulate_grad_batches": 1})
    return module.model.counts.grad[1].item()


def test_a_rank_that_starts_with_only_fillers_adds_no_gradient(texts, tmp_path):
    assert run(first_gradient, texts(1), folder=tmp_path, processes=2) == [0.5, 0.5]  # The mean of 1 and 0.


def in_slices(queue):
    return fit(queue, {"limit_train_batches": 4, "max_epochs": -1})[0].model.trained()


def test_epochs_may_be_slices_of_a_stream(texts, tmp_path):
    assert run(in_slices, texts(17), folder=tmp_path) == [list(range(1, 18))]


def tunes(queue, in_fit):
    from lightning.pytorch.callbacks import LearningRateFinder
    from lightning.pytorch.tuner import Tuner

    from batchfeed.lightning import QueueDataModule
    from tests.support.adapters import Module, lightning_trainer

    finders = [LearningRateFinder(num_training_steps=3, update_attr=False)] * in_fit
    module, trainer, data = Module(), lightning_trainer(callbacks=finders), QueueDataModule(queue, 2, consumer="job")
    if not in_fit:
        Tuner(trainer).lr_find(module, datamodule=data, num_training=3, update_attr=False)
    trainer.fit(module, datamodule=data)
    return module.model.trained()


@pytest.mark.parametrize("in_fit", [False, True])
def test_the_batches_that_a_tuner_tried_are_trained_on(texts, tmp_path, in_fit):
    assert run(tunes, texts(21), in_fit, folder=tmp_path) == [list(range(1, 22))]


def saves_in_the_background(queue):
    from threading import Event

    import lightning
    from lightning.pytorch.plugins.io import AsyncCheckpointIO

    may_write, committed = Event(), []

    class Slow(AsyncCheckpointIO):
        def save_checkpoint(self, *arguments, **options):
            self._ensure_setup()
            self._executor.submit(may_write.wait)
            super().save_checkpoint(*arguments, **options)

    class Watcher(lightning.Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            committed.append(queue.info().consumers[0].step)
            if index == 6:
                may_write.set()

    fit(queue, {"plugins": [Slow()], "callbacks": [Watcher()], "max_steps": 6})
    return [*committed, queue.info().consumers[0].step]


def test_a_checkpoint_is_not_committed_while_it_is_being_written(texts, tmp_path):
    assert run(saves_in_the_background, texts(40), folder=tmp_path) == [[0] * 8 + [4] * 4 + [12]]


def goes_on_to_other_data(queue, other):
    from batchfeed.torch import QueueDataset

    module, trainer, _ = fit(queue, {"max_steps": 2})
    trainer.fit_loop.epoch_loop.max_steps = 4
    trainer.fit(module, iter(list(QueueDataset(other, 2))))
    return trainer.global_step, queue.info().consumers[0].step


def test_training_on_other_data_commits_nothing_of_the_queue(texts, tmp_path):
    assert run(goes_on_to_other_data, texts(40), texts(20, "other"), folder=tmp_path) == [(4, 4)]


def saves_afterwards(queue):
    committed = []
    module, trainer, data = fit(queue, {"saver": {"save_weights_only": True}, "max_steps": 3})
    assert list(Path("run").iterdir())
    committed.append(queue.info().consumers[0].step)
    trainer.fit_loop.epoch_loop.max_steps = 4
    trainer.fit(module, datamodule=data)
    trainer.save_checkpoint("last.ckpt")
    data.commit()
    return [*committed, queue.info().consumers[0].step], module.model.trained()


def test_only_a_checkpoint_that_can_be_resumed_is_committed(texts, tmp_path):
    assert run(saves_afterwards, texts(40), folder=tmp_path) == [([0, 8], list(range(1, 17)))]
