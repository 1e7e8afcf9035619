"""One system's processes. They start once, and stay for all of its measurements."""

import itertools
import multiprocessing
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import psutil

from benchmarks.comparison.drivers import Job
from benchmarks.comparison.environments import Missing
from benchmarks.comparison.store_costs import StoreCosts
from benchmarks.comparison.systems import System
from benchmarks.workloads import Workload
from tests.support import valkey
from tests.support.server import ServerProcess

_ROOT = Path(__file__).parents[2]
_PATIENCE_SECONDS = 120


class Failed(Exception):
    """A process died or hung, or the wrong records arrived."""


class Role:
    def __init__(self, python: Path, driver: str, log: Path) -> None:
        self._log = log
        self._pipe, theirs = multiprocessing.Pipe()
        command = [python, "-m", "benchmarks.comparison.role", driver, str(theirs.fileno())]
        with theirs, log.open("w") as output:
            self.process = subprocess.Popen(
                command, cwd=_ROOT, stdout=output, stderr=output, pass_fds=[theirs.fileno()]
            )

    def tell(self, *order: object) -> None:
        self._pipe.send(order)

    def until(self, state: str) -> None:
        try:
            if self._pipe.poll(_PATIENCE_SECONDS) and self._pipe.recv() == state:
                return
            what = f"was not {state} within {_PATIENCE_SECONDS} s"
        except (EOFError, ConnectionError):
            self.process.wait()
            what = "failed"
        raise Failed(f"the {self._log.stem} {what}\n{self._log.read_text()[-2000:]}".strip())

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        self._pipe.close()


class Rig(ExitStack):
    def __init__(self, system: System, python: Path, folder: Path) -> None:
        super().__init__()
        self.system, self._python, self._folder = system, python, folder
        self._processes: dict[str, psutil.Process] = {}
        self._store: StoreCosts | None = None
        self._jobs = itertools.count()

    def start(self) -> None:
        self._folder.mkdir()
        self._producer = self._role("producer") if "stream" in self.system.modes else None
        self._trainer = self._role("trainer")
        self._port = self._serve()
        self._roles = [role for role in (self._producer, self._trainer) if role]
        for role in self._roles:
            role.until("idle")

    def _watch(self, name: str, process: subprocess.Popen) -> None:
        self._processes[name] = psutil.Process(process.pid)

    def _role(self, name: str) -> Role:
        role = Role(self._python, f"benchmarks.comparison.drivers.{self.system.driver}", self._folder / f"{name}.log")
        self.callback(role.stop)
        self._watch(name, role.process)
        return role

    def _valkey(self, name: str) -> valkey.ValkeyProcess:
        if valkey.PROGRAM is None:
            raise Missing("needs valkey-server or redis-server")
        store = self.enter_context(valkey.ValkeyProcess(self._folder))
        self._watch(name, store.process)
        return store

    def _serve(self) -> int:
        if self.system.server == "redis":
            return self._valkey("server").port
        if self.system.server == "driver":
            role, port = self._role("server"), valkey.free_port()
            role.until("idle")
            role.tell("serve", port)
            role.until("idle")
            return port
        if self.system.server == "batchfeed":
            server = self.enter_context(ServerProcess(self._folder / "data"))
        else:
            store = self._valkey("store")
            self._store = StoreCosts(store)
            server = self.enter_context(ServerProcess(None, "--store", store.url))
        self._watch("server", server.process)
        return server.port

    def _cpu_seconds(self) -> dict[str, float]:
        return {name: sum(process.cpu_times()[:2]) for name, process in self._processes.items()}

    def _store_seconds(self) -> dict[str, float]:
        return self._store.seconds() if self._store else {}

    def measure(self, work: Workload, path: Path, mode: str, thorough: bool = False) -> dict:
        job = Job(work, self._port, f"job-{next(self._jobs)}", dict(self.system.options))
        if self._producer:
            self._producer.tell("produce", job, path)
            self._producer.until("ready")
        self._trainer.tell("train", job, path, thorough)
        self._trainer.until("ready")
        timed = self._roles
        if mode == "drain" and self._producer:
            self._producer.tell("go")
            self._producer.until("done")
            timed = [self._trainer]

        # In this order, so that the store's CPU time leaves out that of being asked.
        before, began = self._store_seconds() | self._cpu_seconds(), time.perf_counter()
        for role in timed:
            role.tell("go")
        for role in timed:
            role.until("done")
        seconds, after = time.perf_counter() - began, self._cpu_seconds() | self._store_seconds()

        for role in self._roles:
            role.tell("go")
            role.until("idle")
        cpu = {name: 1e6 * (after[name] - before[name]) / work.count for name in after}
        if mode == "drain":
            cpu.pop("producer", None)
        return {"records": work.count, "records_per_second": work.count / seconds, "cpu_microseconds": cpu}
