"""One system's processes. They start once, and stay for all of its measurements."""

import ctypes
import itertools
import multiprocessing
import os
import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from importlib.util import find_spec
from pathlib import Path

import psutil

from benchmarks.comparison.drivers import Job
from benchmarks.comparison.environments import Missing
from benchmarks.comparison.systems import System
from benchmarks.workloads import Workload
from tests.support import valkey
from tests.support.server import ServerProcess
from tests.support.staging import until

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
        with suppress(psutil.NoSuchProcess):
            for worker in psutil.Process(self.process.pid).children() if self.process.poll() is None else ():
                worker.kill()
        self.process.kill()
        self.process.wait()
        self._pipe.close()


def _cpu_seconds(process: psutil.Process) -> float:
    """With its children's. It is read from Linux's clock for the process, since psutil counts in steps of 10 ms."""
    seconds, clock = 0.0, ctypes.c_int()
    for each in (process, *process.children()):
        if ctypes.CDLL(None).clock_getcpuclockid(each.pid, ctypes.byref(clock)):
            raise Failed(f"process {each.pid} has ended")
        seconds += time.clock_gettime(clock.value)
    return seconds


class Rig(ExitStack):
    def __init__(self, system: System, python: Path, folder: Path) -> None:
        super().__init__()
        self.system, self._python, self._folder = system, python, folder
        self.processes: dict[str, psutil.Process] = {}
        self._jobs = itertools.count()

    def start(self) -> None:
        if self.system.package and not find_spec(self.system.package):
            raise Missing(f"needs {self.system.package} in the project's environment")
        self._folder.mkdir()
        self._roles = {name: self._role(name) for name in self.system.roles}
        self._port = self._serve() if self.system.server else 0
        for role in self._roles.values():
            role.until("idle")

    def _watch(self, name: str, process: subprocess.Popen) -> None:
        self.processes[name] = psutil.Process(process.pid)

    def _role(self, name: str) -> Role:
        role = Role(self._python, f"benchmarks.comparison.drivers.{self.system.driver}", self._folder / f"{name}.log")
        self.callback(role.stop)
        self._watch(name, role.process)
        return role

    def _valkey(self, name: str, *flags: object) -> valkey.ValkeyProcess:
        if valkey.PROGRAM is None:
            raise Missing("needs valkey-server or redis-server")
        self._redis = self.enter_context(valkey.ValkeyProcess(self._folder, *flags))
        self._watch(name, self._redis.process)
        return self._redis

    def _serve(self) -> int:
        if self.system.server == "redis":
            return self._valkey("server").port
        if self.system.server == "redis on disk":
            return self._valkey("server", *valkey.ALWAYS_ON_DISK, "--auto-aof-rewrite-percentage", 0).port
        if self.system.server == "driver":
            role, port = self._role("server"), valkey.free_port()
            role.until("idle")
            role.tell("serve", port)
            role.until("idle")
            return port
        if self.system.server == "batchfeed":
            server = self.enter_context(ServerProcess(self._folder / "data"))
        else:
            server = self.enter_context(ServerProcess(None, "--store", self._valkey("store").url))
        self._watch("server", server.process)
        return server.port

    def _cpu_seconds(self) -> dict[str, float]:
        return {name: _cpu_seconds(process) for name, process in self.processes.items()}

    def _clean_up(self) -> None:
        """So that the files of one run, and their removal, do not slow the next."""
        if self.system.server == "redis on disk":
            self._redis("BGREWRITEAOF")
            until(lambda: self._redis.info()["aof_rewrite_in_progress"] == "0")
        if self.system.uses_disk:
            os.sync()

    def measure(
        self, work: Workload, path: Path, mode: str, thorough: bool = False, around: Callable = nullcontext
    ) -> dict:
        """The timed part runs in the context that `around` gives."""
        job = Job(work, self._port, f"job-{next(self._jobs)}", dict(self.system.options), path)
        orders = {"producer": ("produce", job), "trainer": ("train", job, thorough)}
        for name, role in self._roles.items():
            role.tell(*orders[name])
            role.until("ready")
        timed = dict(self._roles)
        if mode == "drain" and (producer := timed.pop("producer", None)):
            producer.tell("go")
            producer.until("done")

        with around():
            before, began = self._cpu_seconds(), time.perf_counter()
            for role in timed.values():
                role.tell("go")
            for role in timed.values():
                role.until("done")
            seconds, after = time.perf_counter() - began, self._cpu_seconds()

        for role in self._roles.values():
            role.tell("go")
            role.until("idle")
        self._clean_up()
        cpu = {name: 1e6 * (after[name] - before[name]) / work.count for name in after}
        if mode == "drain":
            cpu.pop("producer", None)
        return {
            "records": work.count,
            "bytes": work.nbytes,
            "records_per_second": work.count / seconds,
            "cpu_microseconds": cpu,
        }
