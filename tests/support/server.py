"""A real server, started as a user would start it."""

import os
import re
import signal
import subprocess
import sys
import threading


def clean_environment(**extra):
    return {key: value for key, value in os.environ.items() if not key.startswith("BATCHFEED_")} | extra


class ServerProcess:
    def __init__(self, data_dir, *flags, env=None, prefix=()):
        self._arguments = [*(["--data-dir", str(data_dir)] if data_dir else []), *flags]
        self._options = {"env": clean_environment(**env or {})}
        self._prefix = prefix
        self.port = 0
        self.start()

    def start(self):
        command = [
            *self._prefix,
            sys.executable,
            "-m",
            "batchfeed",
            "serve",
            "--port",
            str(self.port),
            *self._arguments,
        ]
        self.process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **self._options)
        self.log = []
        for line in self.process.stderr:
            self.log.append(line)
            if serving := re.search(r'serving on (https?://[^\s"]+)', line):
                self.url = serving[1]
                self.port = int(self.url.rpartition(":")[2])
                self._reader = threading.Thread(target=self.log.extend, args=[self.process.stderr])
                self._reader.start()
                return
        self.process.communicate()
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
