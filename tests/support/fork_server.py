"""Starts `python -m batchfeed` by forking an interpreter that has done the imports, which take most of a start.

The result is a process of its own, with real signals, a real exit status and the interpreter's usual end. The fork
server of `multiprocessing` would not do: a process has only one, and its children skip that end.
"""

import gc
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from importlib import import_module

PRELOADED = ["batchfeed.cli", "batchfeed.server.run", "batchfeed.cluster.peers", "batchfeed.storage.valkey.storage"]
# No import reads these variables, so each fork may have its own.
READ_AFTER_IMPORTS = {"BATCHFEED_ALLOW_HOST", "BATCHFEED_TOKEN", "HOME", "PYTEST_CURRENT_TEST", "XDG_STATE_HOME"}


class ForkedProcess:
    """The part of `subprocess.Popen` that tests use, for a process whose `stderr` is a pipe of text."""

    def __init__(self, reports, stderr):
        self._reports, self.stderr = reports, stderr
        self.pid, self.returncode = int(reports.readline()), None

    def poll(self):
        if self.returncode is None:
            # Unlike `select.select`, this takes a descriptor above 1023.
            (reports := select.poll()).register(self._reports)
            if reports.poll(0):
                self.wait()
        return self.returncode

    def wait(self):
        if self.returncode is None:
            with self._reports:
                self.returncode = int(self._reports.readline())
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)


class ForkServer:
    """Its forks all have one seed of `hash`."""

    def __init__(self, environment):
        self._environment = environment
        self._requests, self._theirs = socket.socketpair()
        self._process = None

    def can_give(self, environment):
        return {name for name, _ in environment.items() ^ self._environment.items()} <= READ_AFTER_IMPORTS

    def start(self, arguments, environment):
        if self._process is None:
            # -P keeps this folder off the path, where its `http.py` would hide the standard one.
            command = [sys.executable, "-P", __file__, str(self._theirs.fileno())]
            with self._theirs:
                self._process = subprocess.Popen(command, env=self._environment, pass_fds=[self._theirs.fileno()])
        (reports, their_reports), (stderr, their_stderr) = os.pipe(), os.pipe()
        variables = {name: environment[name] for name in READ_AFTER_IMPORTS & environment.keys()}
        request = json.dumps([os.getcwd(), [*map(str, arguments)], variables]).encode()
        socket.send_fds(self._requests, [request], [their_reports, their_stderr])
        os.close(their_reports)
        os.close(their_stderr)
        return ForkedProcess(os.fdopen(reports, "rb", buffering=0), os.fdopen(stderr))

    def close(self):
        self._requests.close()
        self._theirs.close()
        if self._process:
            self._process.wait()


def reap(*_):
    """Ignoring SIGCHLD would leave no zombies either, but would hide the forks' CPU time from `time`."""
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def fork_for_each(requests):
    """Returns only in a new process, with its folder, arguments and own variables."""
    signal.signal(signal.SIGCHLD, reap)
    while True:
        request, descriptors, _, _ = socket.recv_fds(requests, 2**16, 2)
        if not request:
            os._exit(0)
        reports, stderr = descriptors
        if not os.fork():
            requests.close()
            os.dup2(stderr, 2)
            os.close(stderr)
            fork_and_report(reports)
            return json.loads(request)
        os.close(reports)
        os.close(stderr)


def fork_and_report(reports):
    """Only a parent learns how a process has ended, so one stays behind to write the child's id and exit status."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if pid := os.fork():
        os.close(2)
        os.write(reports, b"%d\n" % pid)
        os.write(reports, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        os._exit(0)
    os.close(reports)


if __name__ == "__main__":
    for module in PRELOADED:
        import_module(module)
    gc.freeze()  # A collection in a fork would copy every page that it walks.
    folder, sys.argv[1:], variables = fork_for_each(socket.socket(fileno=int(sys.argv[1])))
    os.chdir(folder)
    for name in READ_AFTER_IMPORTS:
        os.environ.pop(name, None)
    os.environ.update(variables)
    runpy.run_module("batchfeed", run_name="__main__", alter_sys=True)
