"""What is particular to QueueTrainer: the model's inputs, evaluation, and Trainer's other options."""

import math
from pathlib import Path

import pytest

import batchfeed as bf
from batchfeed.errors import InvalidArgument
from tests.support.frameworks import needs_frameworks, run

pytestmark = [needs_frameworks, pytest.mark.timeout(300)]

PADDED, PACKED = {"batch_size": 2}, {"batch_size": 2, "pack_to": 8}


def loss_one_by_one(model, count):
    import torch

    rows = [torch.tensor([[0, x, *[0] * (x % 5)]]) for x in range(1, count + 1)]
    total = sum(model.eval()(row, labels=row).loss.item() * (row.numel() - 1) for row in rows)
    return total / sum(row.numel() - 1 for row in rows)


def evaluates_while_training(queue, held_out, count):
    from batchfeed.torch import QueueDataset
    from tests.support.adapters import trainer_of

    def metrics(prediction):
        labels = prediction.label_ids
        assert len(prediction.predictions) == len(labels) == len(prediction.losses)
        assert (labels > 0).any(axis=1).all()  # No row is a filler.
        return {"seen": sorted(labels[labels > 0].tolist())}

    datasets = {"padded": QueueDataset(held_out, **PADDED), "packed": QueueDataset(held_out, **PACKED)}
    arguments = {"eval_strategy": "steps", "eval_steps": 2, "eval_on_start": True, "include_for_metrics": ["loss"]}
    trainer = trainer_of(queue, PADDED, arguments | {"max_steps": 99}, eval_dataset=datasets, compute_metrics=metrics)
    trainer.train()
    loss = loss_one_by_one(trainer.model, count)
    for name in datasets:
        rounds = [each for each in trainer.state.log_history if f"eval_{name}_loss" in each]
        assert [each["step"] for each in rounds] == [0, 2, 3]
        assert [each[f"eval_{name}_seen"] for each in rounds] == [list(range(1, count + 1))] * 3
        assert [each[f"eval_{name}_loss"] for each in rounds] == pytest.approx([loss] * 3, rel=1e-5)


@pytest.mark.parametrize(("processes", "count"), [(1, 7), (2, 9), (2, 1)])
def test_every_evaluation_sees_every_record_and_no_filler(texts, tmp_path, processes, count):
    queues = texts(12 * processes), texts(count, "held-out", keep=True, kind="random_shuffle")
    run(evaluates_while_training, *queues, count, folder=tmp_path, processes=processes)


def predicts(held_out):
    from batchfeed.torch import QueueDataset
    from tests.support.adapters import trainer_of

    dataset, seen = QueueDataset(held_out, **PADDED), []

    def metrics(prediction, compute_result):
        seen.extend(prediction.label_ids[:, 1].tolist())
        return {"seen": seen} if compute_result else None

    by_batch = trainer_of(None, {}, {"batch_eval_metrics": True}, compute_metrics=metrics).evaluate(dataset)
    return trainer_of(None, {}, {}).predict(dataset).label_ids[:, 1].tolist(), by_batch["eval_seen"]


def test_predictions_and_metrics_by_batch_come_in_the_queues_order(texts, tmp_path):
    in_order = list(range(1, 10))
    assert run(predicts, texts(9, keep=True), folder=tmp_path, processes=2) == [(in_order, in_order)] * 2


def updates_once(queue, count, options):
    """The gradient must be that of the mean loss of the records' tokens, however they are shared out."""
    import torch

    from tests.support.adapters import trainer_of
    from tests.support.language_models import tiny_llama

    arguments = {
        "optim": "sgd",
        "logging_nan_inf_filter": False,
        "learning_rate": 1.0,
        "max_grad_norm": 0,
        "max_steps": 1,
        "save_strategy": "no",
    }
    trainer, model = (
        trainer_of(queue, options, arguments | {"gradient_accumulation_steps": 9}, model=tiny_llama()),
        tiny_llama(),
    )
    result = trainer.train()
    rows = [torch.tensor([[0, x, *[0] * (x % 5)]]) for x in range(1, count + 1)]
    loss = sum(model(row, labels=row, num_items_in_batch=sum(row.numel() - 1 for row in rows)).loss for row in rows)
    loss.backward()
    for trained, first in zip(trainer.model.parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(trained, first - first.grad, atol=1e-4, rtol=1e-4)
    assert math.isfinite(result.training_loss)


@pytest.mark.parametrize(("count", "options"), [(9, PADDED), (9, PACKED), (1, PACKED)], ids=str)
def test_an_update_is_that_of_the_records_run_one_by_one(texts, tmp_path, count, options):
    run(updates_once, texts(count), count, options, folder=tmp_path, processes=2)


def collates(queue, count):
    from tokenizers import Tokenizer, models
    from transformers import DataCollatorForLanguageModeling, PreTrainedTokenizerFast

    from batchfeed.torch import QueueDataset
    from tests.support.adapters import tiny_gpt2, trainer_of

    tokenizer = Tokenizer(models.WordLevel({str(token): token for token in range(128)}, "0"))
    collator = DataCollatorForLanguageModeling(
        PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="127"), mlm=False
    )
    model = tiny_gpt2(attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)
    arguments = {"max_steps": 1, "gradient_accumulation_steps": 4, "save_strategy": "no"}
    trainer = trainer_of(queue, PADDED, arguments, model=model, data_collator=collator)
    expected = loss_one_by_one(model, count)
    losses = [trainer.evaluate(QueueDataset(queue, size))["eval_loss"] for size in (1, 3, count)]
    assert [*losses, trainer.train().training_loss] == pytest.approx([expected] * 4, rel=1e-5)


def test_a_collators_losses_are_means_over_the_predicted_labels(texts, tmp_path):
    run(collates, texts(7, keep=True), 7, folder=tmp_path)


def classifies(queue, options):
    import torch

    from batchfeed.torch import QueueDataset
    from tests.support.adapters import trainer_of
    from tests.support.language_models import tiny_bert

    trainer = trainer_of(queue, options, {"max_steps": 2}, model=tiny_bert())
    trainer.train()
    result = trainer.predict(QueueDataset(queue, **options))
    alone = [trainer.model(torch.tensor([[1] * n]), labels=torch.tensor([n % 2])) for n in range(1, 6)]
    torch.testing.assert_close(torch.tensor(result.predictions), torch.cat([each.logits for each in alone]))
    assert result.metrics["test_loss"] == pytest.approx(sum(each.loss.item() for each in alone) / 5, rel=1e-5)


@pytest.fixture
def labelled(create):
    components = [bf.Component("input_ids", "int16", [-1]), bf.Component("label", "int8"), bf.Component("url", "text")]
    queue = create(components, keep=True)
    queue.enqueue_many([{"input_ids": [1] * n, "label": n % 2, "url": "unused"} for n in range(1, 6)])
    queue.close()
    return queue


def test_a_classifier_gets_a_mask_its_labels_and_no_other_component(labelled, tmp_path):
    run(classifies, labelled, PADDED, folder=tmp_path, processes=2)


def test_a_classifier_may_not_attend_across_packed_records(labelled, tmp_path):
    with pytest.raises(InvalidArgument, match="would attend across"):
        run(classifies, labelled, PACKED, folder=tmp_path)


def trains_bloom(queue, options):
    from transformers import BloomConfig, BloomForCausalLM

    from tests.support.adapters import trainer_of
    from tests.support.language_models import SIZES

    model = BloomForCausalLM(BloomConfig(**SIZES))
    return trainer_of(queue, options, {"max_steps": 1, "save_strategy": "no"}, model=model).train().global_step


def test_a_causal_model_that_mixes_packed_records_must_be_padded_for(texts, tmp_path):
    queue = texts(8)
    with pytest.raises(InvalidArgument, match="BloomForCausalLM would attend across"):
        run(trains_bloom, queue, PACKED, folder=tmp_path)
    assert run(trains_bloom, queue, PADDED, folder=tmp_path) == [1]


def tags(queue):
    from transformers import BertForTokenClassification

    from batchfeed.torch import QueueDataset
    from tests.support.adapters import trainer_of
    from tests.support.language_models import tiny_bert

    trainer = trainer_of(None, {}, {}, model=tiny_bert(BertForTokenClassification))
    return trainer.predict(QueueDataset(queue, 2)).label_ids.tolist()


def test_the_padding_of_any_models_labels_is_ignored(create, tmp_path):
    queue = create([bf.Component(name, "int32", [-1]) for name in ("input_ids", "labels")], keep=True)
    queue.enqueue_many({"input_ids": [[5, 6], [7]], "labels": [[0, 1], [0]]})
    queue.close()
    assert run(tags, queue, folder=tmp_path) == [[[0, 1], [0, -100]]]


def customised(queue):
    from transformers import DataCollatorWithFlattening, Seq2SeqTrainer, Seq2SeqTrainingArguments

    from batchfeed.torch import QueueDataset
    from batchfeed.transformers import QueueTrainerMixin
    from tests.support import adapters

    class Mine(QueueTrainerMixin, Seq2SeqTrainer):
        def compute_loss(self, model, inputs, **_):
            assert len(inputs["input_ids"]) == 1  # The collator's doing.
            return model(**inputs).loss

    for steps in 2, 9:
        model = adapters.tiny_gpt2(adapters.CountingGPT2)
        options = {"max_steps": steps, "restore_callback_states_from_checkpoint": True, "save_steps": 1}
        args = Seq2SeqTrainingArguments("run", **adapters.QUIET_TRAINER | options)
        data, optimizers = QueueDataset(queue, 2, consumer="job"), (adapters.Counting(model), None)
        Mine(model, args, DataCollatorWithFlattening(), data, optimizers=optimizers).train(True)
    return model.trained()


def test_the_mixin_serves_a_subclass_with_its_own_loss_and_collator(texts, tmp_path):
    assert run(customised, texts(17), folder=tmp_path, processes=2) == [list(range(1, 18))] * 2


def by_epoch(queue):
    from batchfeed.torch import QueueDataset
    from tests.support.adapters import trainer_of

    arguments = {"num_train_epochs": 2.5, "eval_strategy": "epoch", "save_strategy": "epoch"}
    trainer = trainer_of(queue, PADDED, arguments, eval_dataset=QueueDataset(queue, 4))
    trainer.train()
    evaluations = [(each["epoch"], each["step"]) for each in trainer.state.log_history if "eval_loss" in each]
    return evaluations, sorted(path.name for path in Path("run").iterdir())


def test_trainer_evaluates_and_saves_at_the_queues_epochs(texts, tmp_path):
    assert run(by_epoch, texts(8, keep=True), folder=tmp_path) == [
        ([(1, 2), (2, 4), (2.5, 5)], ["checkpoint-2", "checkpoint-4", "checkpoint-5"])
    ]


def packs_up_to_max_steps(queue):
    from tests.support.adapters import trainer_of

    options, results = {"batch_size": 1, "pack_to": 8}, []
    arguments = {"gradient_accumulation_steps": 1, "num_train_epochs": 1, "save_strategy": "no"}
    with pytest.raises(InvalidArgument, match=r"overrides num_train_epochs.*repeated.*subscribe\('epochs', epochs=n"):
        trainer_of(queue, options, arguments).train()
    for source in queue, queue.subscribe("epochs", epochs=1):
        trainer = trainer_of(source, options, arguments | {"max_steps": 5})
        trainer.train()
        results.append((trainer.state.global_step, trainer.state.epoch, len(trainer.model.trained())))
    return results


def test_max_steps_overrides_the_epochs_of_packed_data_as_its_error_says(create, tmp_path):
    queue = create([bf.Component("input_ids", "int16", [-1])], keep=True)
    queue.enqueue_many({"input_ids": [[0, x, 0, 0] for x in range(1, 5)]})  # Two steps.
    queue.close()
    assert run(packs_up_to_max_steps, queue, folder=tmp_path) == [[(5, 2.5, 10), (2, 1, 4)]]


def after_a_plain_trainer(queue):
    from transformers import Trainer

    from tests.support.adapters import trainer_of

    plain = trainer_of(None, {}, {"max_steps": 1}, kind=Trainer)
    plain.train_dataset = [{"input_ids": [0, 99], "labels": [-100, 99]}]
    plain.train()
    trainer = trainer_of(queue, PADDED, {})
    trainer.train(resume_from_checkpoint=True)
    return trainer.model.trained()


def test_a_checkpoint_from_other_data_starts_the_queue(texts, tmp_path):
    assert run(after_a_plain_trainer, texts(5), folder=tmp_path) == [[1, 2, 3, 4, 5, 99]]


def trains(queue, options, arguments, evaluates=False):
    from batchfeed.torch import QueueDataset
    from tests.support.adapters import trainer_of

    trainer = trainer_of(queue, options, arguments, eval_dataset=QueueDataset(queue, 2) if evaluates else None)
    trainer.train(resume_from_checkpoint=True)
    return trainer.model.trained()


def test_half_a_random_state_does_not_stop_a_resume(texts, tmp_path):
    queue = texts(20)
    run(trains, queue, PADDED, {"max_steps": 1}, folder=tmp_path, processes=2)
    random_state = tmp_path / "run/checkpoint-1/rng_state_1.pth"
    random_state.write_bytes(random_state.read_bytes()[:100])
    assert run(trains, queue, PADDED, {}, folder=tmp_path, processes=2) == [list(range(1, 21))] * 2


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ((PACKED, {}), "needs max_steps.*ends sooner"),
        ((PADDED, {"num_train_epochs": 2}), "the data ends after 1"),
        ((PADDED, {"auto_find_batch_size": True}), "auto_find_batch_size"),
        ((PADDED, {}, True), "keep=True"),
    ],
)
def test_what_cannot_be_done_is_refused_before_training(texts, tmp_path, arguments, reason):
    queue = texts(4)
    with pytest.raises(InvalidArgument, match=reason):
        run(trains, queue, *arguments, folder=tmp_path)
    assert queue.size() == 4


def misnames(queue):
    from tests.support.adapters import tiny_gpt2, trainer_of

    def renamed(rows):
        import torch

        return dict.fromkeys(["input_ids", "labels"], torch.tensor([row["tokens"] for row in rows]))

    once, keeps = {"max_steps": 1, "save_strategy": "no"}, {"remove_unused_columns": False}
    for options, arguments, collator in (
        (PADDED, {}, None),
        (PACKED, {}, None),
        (PADDED, keeps, None),
        (PADDED, {}, renamed),
    ):
        with pytest.raises(InvalidArgument, match=r"components are \['tokens', 'label'\].*such as 'input_ids'"):
            trainer_of(queue, options, once | arguments, model=tiny_gpt2(), data_collator=collator).train()
    return trainer_of(queue, PADDED, once | keeps, data_collator=renamed).train().global_step


def test_a_component_that_is_misnamed_is_refused_by_its_name(create, tmp_path):
    queue = create([bf.Component("tokens", "int32", [-1]), bf.Component("label", "int64")])
    queue.enqueue_many({"tokens": [[5, 6], [7, 8]], "label": [0, 1]})
    queue.close()
    assert run(misnames, queue, folder=tmp_path) == [1]


def gives_no_dataset(queue):
    from batchfeed.transformers import QueueTrainer
    from tests.support.adapters import trainer_of

    trainer = trainer_of(None, {}, {})
    for call in (
        lambda: QueueTrainer(trainer.model, trainer.args, train_dataset=queue),
        lambda: QueueTrainer(trainer.model, trainer.args, train_dataset=queue.batches(2)),
        lambda: QueueTrainer(trainer.model, trainer.args, eval_dataset={"held-out": queue}),
        lambda: trainer.evaluate(queue),
        lambda: trainer.predict(queue.subscribe("own")),
    ):
        with pytest.raises(InvalidArgument, match="needs a dataset, not a.*QueueDataset"):
            call()


def test_a_queue_in_place_of_a_dataset_is_refused(texts, tmp_path):
    run(gives_no_dataset, texts(2, keep=True), folder=tmp_path)
