"""Where batchfeed's CPU time goes in the runs of `benchmarks.throughput`, as sampled by Linux's `perf`.

Each process's time is divided between the operating system, compiled code (copies, the kernels, NumPy, the store) and
the Python interpreter. It needs the right to profile the system, as root has.
"""

import argparse
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.comparison import records
from benchmarks.comparison.rig import Rig
from benchmarks.comparison.systems import MODES, RIVALS, SHARES, SYSTEMS
from benchmarks.workloads import WORKLOADS

PARTS = "system", "compiled", "Python"
_SAMPLES_A_SECOND = 2000


def count_samples(script: str) -> Counter[tuple[int, str]]:
    """By process and part, from the lines of `perf script -F pid,ip,dso`."""
    samples = Counter[tuple[int, str]]()
    for line in script.splitlines():
        pid, _, path = line.split(maxsplit=2)
        name = Path(path.strip("() ")).name
        is_python = name.startswith(("python", "libpython"))
        samples[int(pid), "system" if name.startswith("[kernel") else "Python" if is_python else "compiled"] += 1
    return samples


def profile(rig: Rig, name: str, workload: str, mode: str, folder: Path, runs: int) -> Iterator[str]:
    work, output = WORKLOADS[workload].scaled(SHARES[workload].get(name, 1)), folder / "perf.data"
    rig.measure(work, folder / workload, mode)  # Warms it up.
    pids = {role: process.pid for role, process in rig.processes.items()}
    command = ["perf", "record", "-q", f"-F{_SAMPLES_A_SECOND}", "-D-1", "--control=fd:0,1", "-o", output]
    command += ["-p", ",".join(map(str, pids.values()))]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as perf:

        def tell(order: bytes) -> None:
            perf.stdin.write(order)
            perf.stdout.readline()

        @contextmanager
        def sampling() -> Iterator[None]:
            tell(b"enable\n")
            yield
            tell(b"disable\n")

        results = [rig.measure(work, folder / workload, mode, around=sampling) for _ in range(runs)]
        perf.send_signal(signal.SIGINT)
        perf.wait()
    samples = count_samples(subprocess.check_output(["perf", "script", "-i", output, "-F", "pid,ip,dso"], text=True))
    scale = 1e6 / _SAMPLES_A_SECOND / runs / work.count
    for role in results[0]["cpu_microseconds"]:
        figures = " | ".join(f"{samples[pids[role], part] * scale:.3g}" for part in PARTS)
        yield f"| {name} | {workload} | {mode} | {role} | {figures} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--systems", nargs="+", choices=RIVALS, default=list(RIVALS))
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    arguments = parser.parse_args()
    print(f"| CPU µs a record | | | | {' | '.join(PARTS)} |\n|---|---|---|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        for workload in arguments.workloads:
            records.save(WORKLOADS[workload], folder / workload)
        for name in arguments.systems:
            with Rig(SYSTEMS[name], Path(sys.executable), folder / name) as rig:
                rig.start()
                for workload in arguments.workloads:
                    for mode in MODES:
                        print(*profile(rig, name, workload, mode, folder, arguments.runs), sep="\n", flush=True)


if __name__ == "__main__":
    main()
