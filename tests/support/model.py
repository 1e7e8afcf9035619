"""A queue as naive as can be: plain lists, and Philox one sample at a time."""

from itertools import count


def philox(seed, seed2):
    low = 2**32 - 1
    seed, seed2 = seed % 2**64, seed2 % 2**64
    for block in count():
        key, counter = [seed & low, seed >> 32], [block & low, block >> 32, seed2 & low, seed2 >> 32]
        for _ in range(10):
            p, q = 0xD2511F53 * counter[0], 0xCD9E8D57 * counter[2]
            counter = [q >> 32 ^ counter[1] ^ key[0], q & low, p >> 32 ^ counter[3] ^ key[1], p & low]
            key = [(key[0] + 0x9E3779B9) & low, (key[1] + 0xBB67AE85) & low]
        yield from counter


def draw(items, samples, n):
    drawn = []
    for _ in range(n):
        index = next(samples) % len(items)
        drawn.append(items[index])
        items[index] = items[-1]
        items.pop()
    return drawn


class Model:
    """Records are (priority, tokens). A call is a dict, which gets an `outcome` when it ends."""

    def __init__(self, kind, capacity, floor, seed):
        self.kind, self.capacity, self.floor = kind, capacity, floor
        self.samples = philox(seed, 0)
        self.ready, self.producers, self.consumers, self.steps = [], [], [], []
        self.ids = count()
        self.closed = False

    @property
    def sealed(self):
        return self.closed and not self.producers

    def can_never_fill(self, n):
        return n + self.floor > self.capacity and not self.sealed

    def enqueue(self, records):
        call = {"records": list(records), "accepted": 0}
        if not records:
            call["outcome"] = 0
        elif self.closed:
            call["outcome"] = ("queue_closed", 0)
        else:
            self.producers.append(call)
        self.advance()
        return call

    def dequeue(self, n, up_to):
        call = {"n": n, "up_to": up_to}
        if n == 0:
            call["outcome"] = []
        elif self.can_never_fill(n):
            call["outcome"] = ("invalid_argument", None)
        else:
            self.consumers.append(call)
        self.advance()
        return call

    def close(self, cancel):
        self.closed = True
        while cancel and self.producers:
            call = self.producers.pop()
            call["outcome"] = ("queue_closed", call["accepted"])
        self.advance()

    def cancel(self, call):
        for line in (self.producers, self.consumers):
            line[:] = [other for other in line if other is not call]
        self.advance()

    def available(self, n, up_to):
        if self.sealed:
            return min(n, len(self.ready)) if up_to or len(self.ready) >= n else 0
        return n if len(self.ready) - n >= self.floor else 0

    def take(self, n):
        if self.kind == "random_shuffle":
            return draw(self.ready, self.samples, n)
        self.ready.sort(key=lambda item: (item[1][0] if self.kind == "priority" else 0, item[0]))
        taken, self.ready = self.ready[:n], self.ready[n:]
        return taken

    def advance(self):
        while self.advance_producers() | self.advance_consumers():
            pass

    def advance_producers(self):
        moved = False
        while self.producers and len(self.ready) < self.capacity:
            call, moved = self.producers[0], True
            self.ready.append((next(self.ids), call["records"].pop(0)))
            call["accepted"] += 1
            if not call["records"]:
                call["outcome"] = self.producers.pop(0)["accepted"]
        return moved

    def advance_consumers(self):
        moved = False
        while self.consumers:
            call = self.consumers[0]
            n = self.available(call["n"], call["up_to"])
            if not n and not self.sealed:
                break
            call["outcome"], moved = self.take(n) if n else ("out_of_range", None), True
            self.consumers.pop(0)
        return moved
