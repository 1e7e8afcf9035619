"""The time that Valkey spends in batchfeed's scripts, and in the commands that move payloads.

INFO commandstats counts a command that a script calls twice: under its own name, and in the script's time. Scripts use
HSET, HDEL and UNLINK just as payloads do, so the payloads' time comes from the slow log, which shows each call's key.
Both times are by the clock, so they include any while for which Valkey was off its core.
"""

from tests.support.valkey import ValkeyProcess

_LOG_ENTRIES = 10**6


class StoreCosts:
    def __init__(self, store: ValkeyProcess) -> None:
        self._store = store
        self._payload_microseconds = 0
        store("CONFIG", "SET", "slowlog-log-slower-than", 1, "slowlog-max-len", _LOG_ENTRIES)

    def seconds(self) -> dict[str, float]:
        entries = self._store("SLOWLOG", "GET", -1)
        self._store("SLOWLOG", "RESET")
        assert len(entries) < _LOG_ENTRIES
        for _, _, microseconds, command, *_ in entries:
            if len(command) > 1 and b":payload:" in command[1]:
                self._payload_microseconds += microseconds
        scripts = 0
        for line in self._store("INFO", "commandstats").decode().splitlines():
            name, _, fields = line.partition(":")
            if name in ("cmdstat_eval", "cmdstat_evalsha"):
                scripts += int(dict(field.split("=") for field in fields.split(","))["usec"])
        return {"scripts": scripts / 1e6, "payloads": self._payload_microseconds / 1e6}
