"""`for_causal_lm()` on real models, against each record run alone."""

import pytest

import batchfeed as bf
from batchfeed.errors import InvalidArgument
from tests.support.frameworks import needs_frameworks, run

pytestmark = [needs_frameworks, pytest.mark.timeout(300)]

TOKENS = [[(7 * record + place) % 50 for place in range(length)] for record, length in enumerate([5, 1, 9, 3, 2, 7, 4])]
LABELS = [[-100 if place == 1 else token for place, token in enumerate(tokens)] for tokens in TOKENS]
# Neither pad value is a token of the models, or a label that they ignore.
COMPONENTS = [
    bf.Component("input_ids", "int16", [-1], pad_value=-1),
    bf.Component("labels", "int16", [-1], like="input_ids", pad_value=77),
]
LAYOUTS = [
    {"batch_size": 7},
    {"batch_size": 9, "last": "pad", "pad_side": "left"},
    {"batch_size": 1, "pack_to": 32},
    {"batch_size": 4, "pack_to": 12},
]


@pytest.fixture
def filled(create):
    def filled(components=COMPONENTS, **columns):
        queue = create(components, keep=True)
        queue.enqueue_many(columns or {"input_ids": TOKENS, "labels": LABELS})
        queue.close()
        return queue

    return filled


def first_batch(queue, **options):
    from batchfeed.torch import QueueDataset

    with queue.subscribe() as once:
        return next(iter(QueueDataset(once, **options)))


def variable_length_attention(module, query, key, value, mask, *, cu_seq_lens_q, cu_seq_lens_k, **options):
    """What flash attention computes: the rows end to end, with causal attention between each two bounds."""
    import torch

    lengths = cu_seq_lens_q.diff().tolist()
    assert (cu_seq_lens_q.dtype, cu_seq_lens_k.tolist()) == (torch.int32, cu_seq_lens_q.tolist())
    assert options["max_length_q"] == options["max_length_k"] == max(lengths)
    parts = (each.transpose(0, 1).flatten(1, 2).split(lengths, dim=1) for each in (query, key, value))
    outputs = [
        torch.nn.functional.scaled_dot_product_attention(*each, is_causal=True) for each in zip(*parts, strict=True)
    ]
    return torch.cat(outputs, dim=1).transpose(0, 1).unflatten(0, (len(query), -1)), None


def compare_with_single_records(queue):
    import torch
    from transformers import AttentionInterface

    from tests.support.language_models import tiny_gpt2, tiny_llama

    AttentionInterface.register("bounds", variable_length_attention)
    for model in tiny_gpt2().eval(), tiny_llama().eval():
        alone = [model(torch.tensor([tokens])).logits[0] for tokens in TOKENS]
        predictions = torch.cat([logits[:-1] for logits in alone])
        loss = torch.nn.functional.cross_entropy(predictions, torch.tensor([x for row in LABELS for x in row[1:]]))
        for options in LAYOUTS:
            batch = first_batch(queue, **options)
            logits = torch.cat([alone[record] for record in batch.ids[batch.valid]])
            for attention in ["eager", "sdpa", *["bounds"] * ("pack_to" in options)]:
                model.config._attn_implementation = attention
                output = model(**batch.for_causal_lm())
                torch.testing.assert_close(output.logits[batch.mask("input_ids")], logits, atol=1e-4, rtol=1e-4)
                torch.testing.assert_close(output.loss, loss)
            assert (batch.for_causal_lm()["labels"][~batch.mask("input_ids")] == -100).all()


def test_the_loss_and_logits_are_those_of_the_records_run_one_by_one(filled, tmp_path):
    run(compare_with_single_records, filled(), folder=tmp_path)


def train_on_fillers(queue):
    from tests.support.language_models import tiny_gpt2

    for options in {}, {"pack_to": 12}:
        model, batch = tiny_gpt2(), first_batch(queue, batch_size=2, rank=7, world_size=8, **options)
        assert not batch.valid.any()
        loss = model(**batch.for_causal_lm()).loss
        loss.backward()
        assert loss == 0
        assert not any(parameter.grad.any() for parameter in model.parameters())


def test_only_fillers_give_a_loss_and_gradients_of_zero(filled, tmp_path):
    run(train_on_fillers, filled(), folder=tmp_path)


def inputs_of(queue, *names):
    inputs = first_batch(queue, batch_size=2).for_causal_lm(*names)
    return [inputs[name].tolist() for name in ("labels", "attention_mask", "position_ids")]


def test_the_tokens_are_the_labels_by_default(filled, tmp_path):
    queue = filled([bf.Component("tokens", "int32", [-1])], tokens=[[4, 5, 6], [7, 8]])
    assert run(inputs_of, queue, "tokens", folder=tmp_path) == [
        [[[-100, 5, 6], [-100, 8, -100]], [[1, 1, 1], [1, 1, 0]], [[0, 1, 2], [0, 1, 0]]]
    ]


def test_a_producers_own_padding_is_masked(filled, tmp_path):
    components = [bf.Component(name, "int32", [3]) for name in ("input_ids", "attention_mask")]
    queue = filled(components, input_ids=[[9, 5, 6]], attention_mask=[[0, 1, 1]])
    assert run(inputs_of, queue, folder=tmp_path) == [[[[-100, -100, 6]], [[0, 1, 1]], [[0, 0, 1]]]]


@pytest.mark.parametrize(
    ("names", "reason"),
    [((), "like='input_ids'"), (("text",), "needs the component 'text'"), (("score",), "integers with one axis")],
)
def test_other_components_are_refused(filled, tmp_path, names, reason):
    components = [
        *(bf.Component(name, "int32", [-1]) for name in ("input_ids", "labels")),
        bf.Component("score", "int32"),
    ]
    queue = filled(components, input_ids=[[1, 2], [3]], labels=[[1], [2, 3]], score=[0, 1])
    with pytest.raises(InvalidArgument, match=reason):
        run(inputs_of, queue, *names, folder=tmp_path)
