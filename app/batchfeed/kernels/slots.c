#include "kernels.h"

#define LOW_BITS 0x0101010101010101ULL

KERNEL(claim_slots)
{
    Bytes is_used = bytes_arg(call, WRITE);
    int64_t at = int_arg(call), count = 0;
    Ints slots = ints_arg(call, WRITE);
    if (!args_ok(call))
        return NULL;
    if (!fits(at, 0, is_used.size))
        return refuse(call, "the search must start among the slots");

    /* Most are in use, so the flags of 64 slots are gathered into one word, which is tested at once. */
    for (; count < slots.count && at < is_used.size; at += 64) {
        uint64_t free = 0;
        if (fits(at, 64, is_used.size))
            for (int word = 0; word < 8; word++)
                free |= (~load64(is_used.data + at + 8 * word) & LOW_BITS) * 0x0102040810204080ULL >> 56 << 8 * word;
        else
            for (int64_t bit = 0; bit < is_used.size - at; bit++)
                free |= (uint64_t)!is_used.data[at + bit] << bit;
        for (; free && count < slots.count; free &= free - 1) {
            int64_t slot = at + __builtin_ctzll(free);
            is_used.data[slot] = 1;
            set(slots, count++, slot);
        }
    }
    return PyLong_FromLongLong(count);
}

KERNEL(sum_at)
{
    Ints values = ints_arg(call, READ), slots = ints_arg(call, READ);
    if (!args_ok(call))
        return NULL;

    uint64_t sum = 0; /* It wraps round, as NumPy's does. */
    for (int64_t index = 0; index < slots.count; index++) {
        int64_t slot = get(slots, index);
        if (!fits(slot, 1, values.count))
            return refuse(call, "a slot has no value");
        sum += (uint64_t)get(values, slot);
    }
    return PyLong_FromLongLong((int64_t)sum);
}

KERNEL(count_below)
{
    Ints bounds = ints_arg(call, READ), values = ints_arg(call, READ), counts = ints_arg(call, WRITE);
    if (!args_ok(call))
        return NULL;
    if (values.count != counts.count)
        return refuse(call, "each value needs a place for its count");

    /* No branch depends on a value, since the processor would guess half of them wrong. */
    for (int64_t index = 0; index < values.count; index++) {
        int64_t value = get(values, index), first = 0;
        for (int64_t left = bounds.count; left > 1; left -= left / 2)
            first += (get(bounds, first + left / 2) <= value) * (left / 2);
        set(counts, index, first + (bounds.count && get(bounds, first) <= value));
    }
    return finish(call);
}
