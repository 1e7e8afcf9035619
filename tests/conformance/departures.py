"""What batchfeed does in the scenarios where it departs from TensorFlow: each on the recorded queue, with new steps."""

from tests.support.model import draw, philox

INVALID, CLOSED, END = ({"error": code} for code in ("invalid_argument", "cancelled", "out_of_range"))


def tensor(values, dtype="int32", shape=None):
    flat = values if isinstance(values, list) else [values]
    return {"dtype": dtype, "shape": shape or ([len(values)] if flat is values else []), "values": flat}


def ranked(priorities, letters):
    return [tensor(priorities, "int64"), tensor(list(letters) if isinstance(priorities, list) else letters, "string")]


def tensors(value):
    if isinstance(value, dict):
        return value
    return value if isinstance(value, list) and isinstance(value[0], dict) else [tensor(value)]


def put(value, expect=None):
    return {"op": "enqueue", "components": tensors(value), "expect": expect}


def put_many(values):
    return {"op": "enqueue_many", "components": tensors(values), "expect": None}


def get(expect):
    return {"op": "dequeue", "expect": tensors(expect)}


def get_many(n, expect=None, op="dequeue_many"):
    return {"op": op, "n": n, "expect": expect and tensors(expect)}


def up_to(n, expect=None):
    return get_many(n, expect, "dequeue_up_to")


def close(cancel=False):
    return {"op": "close", "cancel_pending_enqueues": cancel, "expect": None}


def size(expect):
    return {"op": "size", "expect": expect}


def start(step):
    return step | {"start": "waiter"}


def join(expect=None):
    return {"op": "join", "id": "waiter", "expect": expect and tensors(expect)}


def shuffled(items, seed, seed2):
    return draw(list(items), philox(seed, seed2), len(items))


IS_CLOSED = {"op": "is_closed", "expect": True}
EIGHT = shuffled(range(1, 9), 13, 14)

# A list is the steps; an error is what creating the queue gives.
DEPARTURES = {
    "create_fifo_variable_dim": [put([1]), put([2, 3]), get_many(2, [tensor([1, 0, 2, 3], shape=[2, 2])])],
    "create_padding_no_shapes": [put([1, 2]), put(3), get_many(1, INVALID), get([1, 2]), get(3)],
    "create_priority_no_shapes": [
        put([tensor(2, "int64"), tensor([1, 2])]), put([tensor(1, "int64"), tensor(3)]),
        get([tensor(1, "int64"), tensor(3)]),
    ],
    "fifo_capacity_zero": INVALID,
    "fifo_waiting_dequeue_many_hides_records": [
        put_many([1, 2]), start(get_many(4)), size(2), put(3), size(3), put(4), join([1, 2, 3, 4]),
    ],
    "fifo_dequeue_many_above_capacity": [get_many(5, INVALID), put_many([1, 2]), up_to(5, INVALID), size(2)],
    "close_twice": [put(1), close(), close(), close(True), close(True), close(), get(1)],
    "close_waits_behind_enqueuers": [
        put(1), start(put(2)), close(), IS_CLOSED, put(3, CLOSED), get(1), join(), get(2), get(END),
    ],
    "close_cancel_overrides_waiting_close": [
        put(1), start(put(2)), close(), close(True), join(CLOSED), get(1), get(END),
    ],
    "close_returns_batch_beyond_capacity": [
        get_many(6, INVALID), put_many([1, 2]), close(), get_many(6, END), size(2), up_to(6, [1, 2]),
    ],
    "padding_declared_zero_is_fixed": [
        put([tensor([1]), tensor([1])]), put([tensor([]), tensor([1, 2])]),
        get_many(2, [tensor([1, 0], shape=[2, 1]), tensor([1, 0, 1, 2], shape=[2, 2])]),
    ],
    "shuffle_waiting_batch_draws_early": [
        put_many([1, 2, 3, 4]), start(get_many(5)), size(4), put(5), put_many([6, 7, 8]), join(EIGHT[:5]),
        close(), up_to(9, EIGHT[5:]),
    ],
    "shuffle_close_redraws_partial_batch": [
        put_many([1, 2, 3, 4, 5, 6]), start(up_to(8)), size(6), close(), join(shuffled(range(1, 7), 15, 16)), size(0),
    ],
    "shuffle_waiting_close_keeps_min": [
        put_many([1, 2, 3]), start(put(4)), close(), IS_CLOSED, get_many(2, INVALID), get(1), join(),
        get_many(3, [3, 4, 2]),
    ],
    "priority_all_tied": [put_many(ranked([1] * 8, "abcdefgh")), get_many(8, ranked([1] * 8, "abcdefgh"))],
    "priority_ties_interleaved": [
        put_many(ranked([2, 1, 2, 1, 1, 2], "abcdef")), get(ranked(1, "b")), put(ranked(1, "g")), put(ranked(2, "h")),
        get_many(3, ranked([1] * 3, "deg")), put(ranked(2, "i")), get_many(5, ranked([2] * 5, "acfhi")),
    ],
    "priority_batch_above_capacity_starves": [
        put_many(ranked([2, 1], "ab")), get_many(3, INVALID), get_many(2, ranked([1, 2], "ba")),
    ],
    "priority_short_up_to_loses_records": [
        put_many(ranked([2, 1], "ab")), close(), get_many(3, END), size(2), up_to(3, ranked([1, 2], "ba")), size(0),
    ],
}  # fmt: skip
