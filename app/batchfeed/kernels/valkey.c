#include "kernels.h"

#define FIELD_BYTES 8
#define MOST_DIGITS 19

static uint8_t *put(uint8_t *to, const void *from, int64_t size)
{
    return size ? (uint8_t *)memcpy(to, from, size) + size : to;
}

KERNEL(join_pairs)
{
    Bytes fields = bytes_arg(call, READ);
    Ints sizes = ints_arg(call, READ);
    Bytes rest = bytes_arg(call, READ);
    if (!args_ok(call))
        return NULL;
    if (fields.size % FIELD_BYTES || fields.size / FIELD_BYTES != sizes.count)
        return refuse(call, "each row needs a field");
    uint8_t *start;
    PyObject *joined = new_bytearray(call, rest.size + sizes.count * (FIELD_BYTES + MOST_DIGITS + 5), &start);
    if (!joined)
        return NULL;

    const char *mismatch = "the data does not match its sizes";
    uint8_t *to = start, digits[MOST_DIGITS];
    for (int64_t row = 0; row < sizes.count; row++) {
        int64_t size = get(sizes, row), first = MOST_DIGITS;
        if (!fits(0, size, rest.size))
            return refuse(call, mismatch);
        for (int64_t left = size; left || first == MOST_DIGITS; left /= 10)
            digits[--first] = '0' + left % 10;
        to = put(to, fields.data + row * FIELD_BYTES, FIELD_BYTES);
        to = put(put(put(to, "$", 1), digits + first, MOST_DIGITS - first), "\r\n", 2);
        to = put(put(to, rest.data, size), "\r\n", 2);
        rest = after(rest, size);
    }
    if (rest.size)
        return refuse(call, mismatch);
    return PyByteArray_Resize(joined, to - start) < 0 ? NULL : Py_NewRef(joined);
}
