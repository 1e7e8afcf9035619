"""The random choices, read back from what the steps do. The seeds are fixed, so no test fails by chance."""

from collections import Counter

import numpy as np
import pytest
from scipy import stats

import batchfeed as bf
from batchfeed.schema.image_steps import RandomBlur, RandomRotation
from batchfeed.transforms.draws import choose
from tests.support.inputs import image, pixels

COUNT = 20_000
LEAST_P = 0.001


def outcomes(augmentation, record, count=COUNT):
    batch = augmentation.apply(np.repeat(record[None], count, axis=0), seed=1)
    return [row.tobytes() for row in batch]


def assert_even(seen, expected):
    counts = Counter(seen)
    assert counts.keys() == set(expected)
    weights = Counter(expected)
    wanted = [len(seen) * weights[key] / len(expected) for key in counts]
    assert stats.chisquare(list(counts.values()), wanted).pvalue > LEAST_P


RECORD = np.arange(1, 10, dtype=np.uint8).reshape(3, 3)


def test_a_crop_is_uniform_over_every_place_both_ends_included():
    padded = np.pad(RECORD, 1)
    places = [padded[top : top + 2, left : left + 3].tobytes() for top in range(4) for left in range(3)]
    assert_even(outcomes(bf.ImageAugmentation().add_random_crop((2, 3), padding=1), RECORD), places)


def test_two_flips_are_each_even_and_independent():
    both = bf.ImageAugmentation().add_random_flip_leftright().add_random_flip_updown()
    assert_even(outcomes(both, RECORD), [RECORD[::a, ::b].tobytes() for a in (1, -1) for b in (1, -1)])


@pytest.mark.parametrize("rotations", [(0, 1, 2, 3), (1, 1, 2)])
def test_quarter_turns_are_uniform_over_the_list(rotations):
    seen = outcomes(bf.ImageAugmentation().add_random_90degrees_rotation(rotations), RECORD)
    assert_even(seen, [np.rot90(RECORD, turns).tobytes() for turns in rotations])


def test_reversal_is_even_and_independent_of_the_record_before():
    seen = outcomes(bf.SequenceAugmentation().add_random_reverse(), RECORD[0])
    ways = [RECORD[0].tobytes(), RECORD[0, ::-1].tobytes()]
    assert_even(list(zip(seen[::2], seen[1::2], strict=True)), [(a, b) for a in ways for b in ways])


@pytest.mark.parametrize(("step", "low", "high"), [(RandomRotation(max_angle=30), -30, 30), (RandomBlur(), 0, 5)])
def test_half_the_images_get_a_uniform_amount(step, low, high):
    amounts = choose(step, "key", np.arange(COUNT))
    chosen = amounts[~np.isnan(amounts)]
    assert stats.binomtest(len(chosen), COUNT).pvalue > LEAST_P
    assert low <= chosen.min() <= chosen.max() <= high
    assert stats.kstest(chosen, stats.uniform(low, high - low).cdf).pvalue > LEAST_P


@pytest.mark.parametrize("method", ["add_random_rotation", "add_random_blur"])
def test_the_other_half_are_left_exactly_alone(method):
    record = pixels(6, 6).astype(np.float64)
    augmentation = getattr(bf.ImageAugmentation(), method)(100)
    assert stats.binomtest(outcomes(augmentation, record, 400).count(record.tobytes()), 400).pvalue > LEAST_P


async def test_choices_follow_from_the_seed_the_names_and_the_id_alone():
    crops = bf.ImageAugmentation().add_random_crop((3, 3))
    components = [image(augmentation=crops), bf.input_data([8, 8, 3], None, "uint8", None, crops, "view")]

    async def deliver(sizes=(40,), **options):
        queue = bf.FIFOQueue(components, **{"seed": 1, **options})
        await queue.enqueue_many({"x": pixels(40, 8, 8, 3), "view": pixels(40, 8, 8, 3)})
        batches = [await queue.dequeue_many(size, training=True) for size in sizes]
        assert not np.array_equal(batches[0]["x"], batches[0]["view"])
        return np.concatenate([batch["x"] for batch in batches]).tobytes()

    assert await deliver() == await deliver(sizes=(30, 1, 9))
    assert await deliver(name="a") == await deliver(name="a")
    others = [{}, {"seed": 2}, {"seed2": 1}, {"name": "a"}, {"name": "b"}]
    assert len({await deliver(**options) for options in others}) == len(others)


def test_a_seed_gives_the_same_choices_in_every_release():
    flips = bf.SequenceAugmentation().add_random_reverse().apply(np.tile([0, 1], (16, 1)), seed=7)
    assert "".join(map(str, flips[:, 0])) == "0101111010011001"
