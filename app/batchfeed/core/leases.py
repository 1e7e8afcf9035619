"""When consumers' leases run out. Leases are not journaled: after a restart each one starts in full."""


class Leases:
    def __init__(self) -> None:
        self._deadlines: dict[str, float] = {}

    def renew(self, consumer: str, lease: float | None, now: float) -> None:
        if lease is None:
            self.drop(consumer)
        else:
            self._deadlines[consumer] = now + lease

    def drop(self, consumer: str) -> None:
        self._deadlines.pop(consumer, None)

    def overdue(self, now: float) -> list[str]:
        return [consumer for consumer, deadline in self._deadlines.items() if deadline <= now]

    def next_due_in(self, now: float) -> float | None:
        return min(self._deadlines.values()) - now if self._deadlines else None
