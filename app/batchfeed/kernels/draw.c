#include "kernels.h"

KERNEL(philox)
{
    uint64_t seed = int_arg(call), seed2 = int_arg(call);
    int64_t first = int_arg(call);
    Ints samples = ints_arg(call, WRITE);
    if (!args_ok(call))
        return NULL;
    if (samples.count % 4 || first < 0)
        return refuse(call, "samples come in whole blocks, which count from 0");

    for (int64_t at = 0; at < samples.count; at += 4) {
        uint64_t block = (uint64_t)first + at / 4;
        uint32_t c0 = block, c1 = block >> 32, c2 = seed2, c3 = seed2 >> 32, k0 = seed, k1 = seed >> 32;
        for (int round = 0; round < 10; round++, k0 += 0x9E3779B9, k1 += 0xBB67AE85) {
            uint64_t p = c0 * 0xD2511F53ULL, q = c2 * 0xCD9E8D57ULL;
            c0 = (q >> 32) ^ c1 ^ k0, c1 = q, c2 = (p >> 32) ^ c3 ^ k1, c3 = p;
        }
        set(samples, at, c0), set(samples, at + 1, c1), set(samples, at + 2, c2), set(samples, at + 3, c3);
    }
    return finish(call);
}

KERNEL(draw)
{
    Ints slots = ints_arg(call, WRITE), samples = ints_arg(call, READ), taken = ints_arg(call, WRITE);
    if (!args_ok(call))
        return NULL;
    if (samples.count > slots.count || samples.count != taken.count)
        return refuse(call, "each sample needs a slot to draw and a place to put it");

    for (int64_t turn = 0; turn < samples.count; turn++) {
        int64_t last = slots.count - 1 - turn;
        int64_t pick = (int64_t)((uint64_t)get(samples, turn) % (uint64_t)(last + 1));
        set(taken, turn, get(slots, pick));
        set(slots, pick, get(slots, last));
    }
    return finish(call);
}
