#include "kernels.h"

#define MISMATCH "the cells, the sizes and the parts do not match"
#define WRONG_COUNTS "each chain needs a cell, and there must be a place for each cell"
/* Cells are scattered, so each is asked for this many turns before it is needed. */
#define AHEAD 16
#define CACHE_LINE 64

KERNEL(follow_links)
{
    Ints links = ints_arg(call, READ), locations = ints_arg(call, READ), counts = ints_arg(call, READ);
    Ints cells = ints_arg(call, WRITE);
    struct Chain {
        int64_t cell, first, place;
    } *chains = scratch(call, locations.count, sizeof *chains);
    if (!args_ok(call))
        return NULL;
    if (locations.count != counts.count)
        return refuse(call, WRONG_COUNTS);

    int64_t total = 0, open = 0;
    for (int64_t row = 0; row < locations.count; row++) {
        int64_t count = get(counts, row), location = get(locations, row), last = location >> 1;
        if (!count || !fits(total, count, cells.count))
            return refuse(call, WRONG_COUNTS);
        for (int64_t place = 0; place < count; place++)
            set(cells, total + place, last - (count - 1 - place));
        chains[open] = (struct Chain){last, total, total + count - 1};
        open += location & (count > 1);
        total += count;
    }
    if (total != cells.count)
        return refuse(call, WRONG_COUNTS);

    /* All chains advance together, so that the processor waits for many links at once. */
    while (open) {
        int64_t still_open = 0;
        for (int64_t index = 0; index < open; index++) {
            struct Chain chain = chains[index];
            if (!fits(chain.cell, 1, links.count))
                return refuse(call, "a cell has no link");
            chain.cell = get(links, chain.cell);
            set(cells, --chain.place, chain.cell);
            chains[still_open] = chain;
            still_open += chain.place > chain.first;
        }
        open = still_open;
    }
    return finish(call);
}

typedef struct {
    uint8_t *data;
    int64_t width, capacity;
    Ints cells;
    int64_t turn;
} Arena;

/* The next cell, or no bytes if there is none or it lies outside. */
static inline Bytes next_cell(Arena *arena)
{
    if (arena->turn + AHEAD < arena->cells.count) {
        int64_t later = get(arena->cells, arena->turn + AHEAD);
        if (fits(later, 1, arena->capacity)) {
            __builtin_prefetch(arena->data + later * arena->width);
            __builtin_prefetch(arena->data + later * arena->width + smaller(CACHE_LINE, arena->width - 1));
        }
    }
    int64_t cell = arena->turn < arena->cells.count ? get(arena->cells, arena->turn++) : -1;
    return fits(cell, 1, arena->capacity) ? (Bytes){arena->data + cell * arena->width, arena->width} : (Bytes){0};
}

static inline PyObject *copy_rows(Call *call, bool is_writing)
{
    int64_t count, part_count;
    Bytes bytes = bytes_arg(call, is_writing ? WRITE : READ);
    int64_t width = int_arg(call);
    Ints cells = ints_arg(call, READ), *sizes = ints_list_arg(call, READ, &count);
    Bytes *parts = bytes_list_arg(call, is_writing ? READ : WRITE, &part_count);
    if (!args_ok(call))
        return NULL;
    if (width <= 0 || width > bytes.size || !count || count != part_count || !all_have(sizes, count, sizes->count))
        return refuse(call, MISMATCH);

    Arena arena = {bytes.data, width, bytes.size / width, cells, 0};
    for (int64_t row = 0; row < sizes->count; row++) {
        Bytes cell = next_cell(&arena);
        if (!cell.size)
            return refuse(call, MISMATCH);
        for (int64_t index = 0; index < count; index++) {
            Bytes part = parts[index];
            int64_t left = get(sizes[index], row);
            if (!fits(0, left, part.size))
                return refuse(call, MISMATCH);
            while (left) {
                if (!cell.size && !(cell = next_cell(&arena)).size)
                    return refuse(call, MISMATCH);
                int64_t size = smaller(left, cell.size);
                memmove(is_writing ? cell.data : part.data, is_writing ? part.data : cell.data, size);
                cell = after(cell, size), part = after(part, size), left -= size;
            }
            parts[index] = part;
        }
        if (is_writing && cell.size)
            memset(cell.data, 0, cell.size);
    }
    while (count && !parts[count - 1].size)
        count--;
    return count || arena.turn != cells.count ? refuse(call, MISMATCH) : finish(call);
}

KERNEL(write_cells)
{
    return copy_rows(call, true);
}

KERNEL(read_cells)
{
    return copy_rows(call, false);
}
