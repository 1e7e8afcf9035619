"""A real server, in a process of its own."""

import itertools
import os
import re
import signal
import subprocess
import sys
import threading


def clean_environment(**extra):
    return {key: value for key, value in os.environ.items() if not key.startswith("BATCHFEED_")} | extra


class ServerProcess:
    # Tests set two fork servers here. They take turns, so that `hash` differs between servers and after a restart.
    fork_servers = ()
    _numbers = itertools.count()

    def __init__(self, data_dir, *flags, env=None, prefix=(), fork=True):
        """`fork=False` asks for the true command line, as a test of resident memory must: a fork shares its pages."""
        self._arguments = [*(["--data-dir", str(data_dir)] if data_dir else []), *flags]
        self._environment, self._prefix = clean_environment(**env or {}), prefix
        usable = [each for each in self.fork_servers if fork and not prefix and each.can_give(self._environment)]
        self._turns = itertools.islice(itertools.cycle(usable), next(self._numbers), None)
        self.port = 0
        self.start()

    def start(self):
        arguments = ["serve", "--port", str(self.port), *self._arguments]
        if fork_server := next(self._turns, None):
            self.process = fork_server.start(arguments, self._environment)
        else:
            command = [*self._prefix, sys.executable, "-m", "batchfeed", *arguments]
            self.process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=self._environment)
        self.log = []
        for line in self.process.stderr:
            self.log.append(line)
            if serving := re.search(r'serving on (https?://[^\s"]+)', line):
                self.url = serving[1]
                self.port = int(self.url.rpartition(":")[2])
                self._reader = threading.Thread(target=self.log.extend, args=[self.process.stderr])
                self._reader.start()
                return
        self.process.stderr.close()
        self.process.wait()
        raise RuntimeError("".join(self.log))

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        self.process.wait()
        self._reader.join()
        self.process.stderr.close()
        assert "Traceback" not in "".join(self.log), "".join(self.log)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.stop()

    def kill_and_restart(self):
        self.stop(signal.SIGKILL)
        self.start()
