"""Pipelines in a queue: on either side, in every layout, and with every way of making batches."""

import pickle

import numpy as np
import pytest

import batchfeed as bf
from batchfeed.errors import InvalidArgument, OutOfRange, SpecMismatch, TooLarge
from tests.support.http import SAFETENSORS
from tests.support.inputs import cifar, drain, image, pixels

P, A = bf.ImagePreprocessing, bf.ImageAugmentation
SIDES = pytest.mark.parametrize("side", ["client", "server"])
IMAGES = pixels(12, 8, 8, 3)


def sequences(preprocessing=None, augmentation=None, dtype="int32"):
    return bf.input_data([None, None], None, dtype, preprocessing, augmentation, "x")


async def filled(make, components, columns, **spec):
    queue = await make(components, **spec)
    await queue.enqueue_many(columns)
    await queue.close()
    return queue


def test_every_way_of_asking_gives_the_same_values(client, container, create, http):
    def dequeued(queue, side):
        return [queue.dequeue_up_to(size, training=True, transform_on=side)["x"] for size in (5, 9)]

    def streamed(queue, side):
        return [batch["x"] for batch in queue.batches(4, training=True, transform_on=side)]

    def singly(queue, side):
        return [queue.dequeue(training=True, transform_on=side)["x"][None] for _ in IMAGES]

    def as_json(queue, side):
        http("PUT", "q/consumers/c", {"batch_size": 4, "training": True})
        first, again = (http("POST", "q/consumers/c/fetch?generation=1&step=0&max_steps=9").json for _ in range(2))
        assert first == again
        return [np.float32(step["batch"]["x"]) for step in first["steps"]]

    results = set()
    for ask in (dequeued, streamed, singly, as_json):
        for side in ("client", "server"):
            queue = create([cifar()], seed=3)
            queue.enqueue_many({"x": IMAGES})
            queue.close()
            values = np.concatenate(ask(queue, side))
            results.add(values.tobytes())
            queue.delete()
    assert len(results) == 1
    assert (values.shape, values.dtype) == (IMAGES.shape, np.float32)
    assert values.mean(axis=(0, 1, 2)) == pytest.approx([0, 0, 0], abs=1e-5)
    assert values.std() == pytest.approx(1)


def test_each_epoch_is_augmented_anew_and_alike_for_every_way_of_asking(create):
    queue = create([cifar()], keep=True)
    queue.enqueue_many({"x": IMAGES})
    queue.close()

    results = []
    for side in ("client", "server"):
        options = {"training": True, "transform_on": side}
        streamed, dequeued = (queue.subscribe(f"{way}-{side}", epochs=3) for way in ("streamed", "dequeued"))
        results.append(np.concatenate([batch["x"] for batch in streamed.batches(5, **options)]))
        results.append(np.concatenate([dequeued.dequeue_many(6, **options)["x"] for _ in range(6)]))
    assert len({values.tobytes() for values in results}) == 1
    assert len({epoch.tobytes() for epoch in np.split(results[0], 3)}) == 3


async def test_augmentation_needs_training_to_be_said(make):
    component = image(preprocessing=P().add_image_normalization(), augmentation=A().add_random_crop((4, 4)))
    queue = await filled(make, [component], {"x": IMAGES})
    for ask in (queue.dequeue, lambda: queue.dequeue_many(2), lambda: queue.batches(2)):
        with pytest.raises(InvalidArgument, match="say training=true"):
            await ask()
    assert (await queue.dequeue_many(2, training=True))["x"].shape == (2, 4, 4, 3)
    np.testing.assert_allclose((await queue.dequeue_many(2, training=False))["x"], IMAGES[2:4] / 255)
    np.testing.assert_allclose((await queue.dequeue(training=False))["x"], IMAGES[4] / 255)
    [rest] = await drain(queue.batches(9, training=False))
    np.testing.assert_allclose(rest["x"], IMAGES[5:] / 255)


async def test_peek_and_the_raw_layout_give_what_is_stored_and_fit_nothing(make):
    queue = await make([cifar()])
    await queue.enqueue_many({"x": IMAGES})
    np.testing.assert_array_equal((await queue.peek(2))["x"], IMAGES[:2], strict=True)
    np.testing.assert_array_equal((await queue.dequeue(layout="raw"))["x"], IMAGES[0], strict=True)
    np.testing.assert_array_equal((await queue.dequeue_many(2, layout="raw"))["x"], IMAGES[1:3], strict=True)
    async with queue.batches(2, layout="raw") as stream:
        np.testing.assert_array_equal((await anext(stream))["x"], IMAGES[3:5], strict=True)
    assert await queue.statistics() is None


@SIDES
async def test_images_of_different_sizes_make_one_batch_with_fillers(make, side):
    images = [pixels(*size, 3) for size in [(4, 9), (7, 5), (4, 9)]]
    steps = P().add_crop_center((4, 4)).add_image_normalization()
    queue = await filled(make, [image((None, None, 3), steps), bf.Component("y", "text")], {"x": images, "y": [*"abc"]})
    with pytest.raises(InvalidArgument, match="not one of the variable components"):
        queue.batches(2, group_by="x")
    full, last = await drain(queue.batches(2, last="pad", transform_on=side))
    np.testing.assert_allclose(full["x"], np.stack([images[0][:, 2:6], images[1][1:5, :4]]) / 255)
    assert (full.lengths, last.valid.tolist(), last["y"].tolist()) == ({}, [True, False], ["c", ""])
    assert not last["x"][1].any()


@SIDES
@pytest.mark.parametrize("layout", ["padded", "ragged", "sparse"])
async def test_steps_never_see_padding(make, layout, side):
    steps = bf.DataPreprocessing().add_featurewise_zero_center().add_samplewise_stdnorm()
    component = sequences(steps, bf.SequenceAugmentation().add_random_reverse())
    queue = await filled(make, [component], {"x": [[1, 5, 5, 1], [], [7, 11]]})
    batch = await queue.dequeue_many(3, training=True, layout=layout, transform_on=side)
    assert [sorted(row.tolist()) for row in batch.rows("x")] == [[-2, -2, 0, 0], [], [1, 3]]
    if layout == "padded":
        assert not batch["x"][~batch.mask("x")].any()


@SIDES
async def test_sequence_padding_keeps_the_real_lengths(make, side):
    steps = bf.SequencePreprocessing().add_sequence_padding(3, padding="pre", truncating="pre", value=-1)
    queue = await filled(make, [sequences(steps)], {"x": [[1, 2, 3, 4], [5], [6, 7], [1, 2, 3, 4]]})
    with pytest.raises(InvalidArgument, match="pad_to of 'x' must be 3"):
        await queue.dequeue_many(2, pad_to=5)
    async with queue.batches(3, transform_on=side, prefetch=0) as stream:
        batch = await anext(stream)
        assert (await queue.dequeue())["x"].tolist() == [2, 3, 4]
    assert batch["x"].tolist() == [[2, 3, 4], [-1, -1, 5], [-1, 6, 7]]
    assert batch.mask("x").sum(axis=1).tolist() == batch.lengths["x"].tolist() == [3, 1, 2]


async def test_steps_are_planned_by_delivered_lengths(make):
    steps = bf.SequencePreprocessing().add_sequence_padding(4)
    queue = await filled(make, [sequences(steps)], {"x": [[1] * 100] * 6})
    batches = await drain(queue.batches(max_tokens=12, layout="ragged"))
    assert [batch.lengths["x"].tolist() for batch in batches] == [[4, 4, 4]] * 2


@SIDES
async def test_packing_and_limits_apply_to_the_new_dtype(make, side):
    steps = bf.DataPreprocessing().add_featurewise_stdnorm(2)
    queue = await filled(make, [sequences(steps)], {"x": [[1, 3, 5], [9] * 5, [7]]})
    [batch] = await drain(queue.batches(1, pack_to=4, too_long="skip", transform_on=side))
    assert (batch["x"].tolist(), batch.segment_ids["x"].tolist()) == ([[0.5, 1.5, 2.5, 3.5]], [[1, 1, 1, 2]])


async def test_a_record_that_its_steps_cannot_take_is_refused(make):
    queue = await make([image((None, None), augmentation=A().add_random_crop((3, 3)))])
    with pytest.raises(InvalidArgument, match=r"record 1, component 'x': random_crop: .* image of \[2, 9\]"):
        await queue.enqueue_many({"x": [pixels(3, 3), pixels(2, 9)]})
    async with queue.writer() as writer:
        await writer.put({"x": pixels(4, 4)})
        with pytest.raises(InvalidArgument, match="larger than an image"):
            await writer.put({"x": pixels(1, 4)})
    assert await queue.size() == 1


def test_a_pipeline_as_json(http):
    component = {"name": "x", "dtype": "uint8", "shape": [-1, -1]}
    component["data_augmentation"] = [{"method": "random_90degrees_rotation", "rotations": [1]}]
    component["data_preprocessing"] = [{"method": "featurewise_zero_center"}]
    assert http("PUT", "q", {"components": [component], "fit_records": 1}).status == 201
    refused = http("POST", "q/enqueue", {"records": [[[[1, 2]]]]})
    assert refused.problem == (400, "invalid_argument")
    assert "square" in refused.json["detail"]
    http("POST", "q/enqueue", {"records": [[[[1, 2], [3, 6]]]]})
    assert http("POST", "q/dequeue?n=1").problem == (400, "invalid_argument")
    assert http("PUT", "q/consumers/c", {"n": 1}).problem == (400, "invalid_argument")
    assert (http("GET", "q/inputs").json["fitted"], http("GET", "q/statistics").status) == (False, 204)
    assert http("POST", "q/statistics/sample").json["batch"] == {"x": [[[1, 2], [3, 6]]]}
    assert http("POST", "q/dequeue?training").json["record"] == {"x": [[-1, 3], [-2, 0]]}
    assert (
        http("GET", "q/statistics").json == http("POST", "q/statistics/fit").json == {"statistics": {"x": {"mean": 3}}}
    )
    assert http("PUT", "q/statistics", {"statistics": {"x": {"mean": 3}}}).status == 204
    assert http("PUT", "q/statistics", {"statistics": {"x": {"mean": 4}}}).problem == (409, "spec_mismatch")
    [listed] = http("GET", "q/inputs").json["inputs"]
    assert listed["data_augmentation"] == component["data_augmentation"]
    assert listed["training"] == {"dtype": "float32", "batch_shape": [None, None, None]}


def test_attaching_compares_the_steps_and_not_the_statistics(create):
    queue = create([cifar()])
    queue.enqueue_many({"x": IMAGES})
    queue.close()
    queue.fit()
    assert create([cifar()]).inputs == [cifar()]
    with pytest.raises(SpecMismatch, match="components"):
        create([cifar().placeholder])
    with pytest.raises(SpecMismatch, match="fit_records is 1000, not 5"):
        create([cifar()], fit_records=5)


def test_a_batch_is_bounded_after_its_transforms(own_server):
    with bf.Client(own_server("--limit", "batch_bytes=50000").url) as client:
        steps = P().add_resize((100, 100), "nearest").add_image_normalization()
        queue = client.create_queue("q", components=[image((1, 1), steps)])
        queue.enqueue_many({"x": pixels(4, 1, 1)})
        queue.close()
        with pytest.raises(TooLarge, match="80000 bytes after its transforms.*batch_bytes=50000"):
            queue.dequeue_many(2)
        assert queue.dequeue_many(1).ids.tolist() == [0]
        # What the server will not make, the client makes for itself.
        assert [len(batch["x"]) for batch in queue.batches(2, transform_on="server")] == [2, 1]


def test_pytorch_gets_the_delivered_dtype(create):
    torch = pytest.importorskip("torch")
    from batchfeed.torch import QueueDataset

    queue = create([cifar()])
    queue.enqueue_many({"x": IMAGES})
    queue.close()
    dataset = pickle.loads(pickle.dumps(QueueDataset(queue, 12, training=True)))
    [batch] = list(dataset)
    assert (batch["x"].dtype, batch["x"].add_(1).shape) == (torch.float32, IMAGES.shape)


# Custom steps


def doubled(batch):
    if (batch < 0).any():
        raise ArithmeticError("negative")
    return batch * 2


async def test_a_custom_function_gets_whole_records_and_its_failure_loses_none(make):
    steps = bf.DataPreprocessing().add_custom_preprocessing(doubled)
    queue = await filled(make, [sequences(steps)], {"x": [[1, 2], [3], [4], [-1], [5]]})
    with pytest.raises(InvalidArgument, match="only in the client"):
        await queue.dequeue_many(2, transform_on="server")
    assert (await queue.dequeue_many(2))["x"].tolist() == [[2, 4], [6, 0]]
    with pytest.raises(InvalidArgument, match=r"'doubled' .* records \[2, 3\], raised ArithmeticError") as failure:
        await queue.dequeue_many(2)
    assert isinstance(failure.value.__cause__, ArithmeticError)
    assert (await queue.dequeue())["x"].tolist() == [8]
    async with queue.batches(1) as stream:
        with pytest.raises(InvalidArgument, match=r"records \[3\]"):
            await anext(stream)
        assert [batch["x"].tolist() async for batch in stream] == [[[10]]]
    with pytest.raises(OutOfRange):
        await queue.dequeue()
    assert (await queue.info()).consumers == []


def test_a_caller_without_the_function_is_refused_before_anything_is_taken(create, client, container, http):
    component = sequences(bf.DataPreprocessing().add_custom_preprocessing(doubled))
    create([component]).enqueue([[1]])
    stranger = client.queue("q", container=container)
    for ask in (stranger.dequeue, lambda: stranger.batches(1)):
        with pytest.raises(InvalidArgument, match="custom step 'doubled'.*create_queue"):
            ask()
    http("PUT", "q/consumers/c", {"n": 1})
    for route in ("dequeue?n=1", "consumers/c/fetch?generation=1&step=0"):
        assert http("POST", f"q/{route}", Accept=SAFETENSORS).problem == (400, "invalid_argument")
    assert pickle.loads(pickle.dumps(create([component]))).dequeue()["x"].tolist() == [2]


async def test_a_subclass_written_for_tflearn_and_the_statistics_after_its_step(make):
    class Brighter(bf.ImageAugmentation):
        def add_brightness(self, amount):
            self.methods.append(self._brighten)
            self.args.append([amount])

        def _brighten(self, batch, amount):
            return [sample + amount for sample in batch]

    augmentation = Brighter()
    augmentation.add_brightness(10)
    component = image((1, 2), P().add_featurewise_zero_center(), augmentation, "float32")
    queue = await filled(make, [component], {"x": [[[1, 3]], [[5, 7]]]})
    async with queue.batches(1, training=True, prefetch=0) as stream:
        assert (await anext(stream))["x"].tolist() == [[[-3, -1]]]
        assert await queue.statistics() == {"x": {"mean": 14}}
        assert (await queue.dequeue(training=False, transform_on="server"))["x"].tolist() == [[-9, -7]]


async def test_a_custom_augmentation_repeats_its_choices(make):
    noise = bf.DataAugmentation().add_custom_augmentation(lambda record, random: record + random.random())
    queue = await filled(make, [image((), None, noise, "float64")], {"x": [0, 0, 0]})
    async with queue.batches(3, training=True) as stream:
        first = (await anext(stream))["x"].tolist()
    assert len(set(first)) == 3
    assert [(await queue.dequeue(training=True))["x"] for _ in range(3)] == first


async def test_a_custom_step_declares_what_it_changes(make):
    def tokenize(texts):
        return [list(text.encode()) for text in texts]

    undeclared = bf.DataPreprocessing().add_custom_preprocessing(tokenize)
    with pytest.raises(InvalidArgument, match="declare any new dtype= or shape="):
        undeclared.apply(["ab"])
    steps = bf.SequencePreprocessing().add_custom_preprocessing(tokenize, shape=[None], dtype="int16")
    component = image((), steps.add_sequence_padding(3), dtype="text")
    queue = await filled(make, [component], {"x": ["abcd", "e"]})
    with pytest.raises(InvalidArgument, match="cannot be planned by the length"):
        queue.batches(2, group_by="x")
    [batch] = await drain(queue.batches(2))
    assert batch["x"].tolist() == [[97, 98, 99], [101, 0, 0]]


@SIDES
async def test_sequence_padding_cuts_records_that_are_packed_and_does_not_pad_them(make, side):
    component = sequences(bf.SequencePreprocessing().add_sequence_padding(3, padding="pre"))
    queue = await filled(make, [component], {"x": [[1, 2, 3, 4], [5]]})
    [batch] = await drain(queue.batches(1, pack_to=4, transform_on=side))
    assert batch["x"].tolist() == [[1, 2, 3, 5]]


@SIDES
async def test_steps_leave_the_stored_records_alone(make, side):
    component = image(preprocessing=P().add_image_normalization(), dtype="float32")
    queue = await filled(make, [component], {"x": IMAGES})
    async with queue.batches(12, transform_on=side) as stream:
        await anext(aiter(stream))
    np.testing.assert_array_equal((await queue.dequeue_many(12, layout="raw"))["x"], IMAGES)
