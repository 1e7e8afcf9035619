"""The peers' Python environments, each installed from its file in requirements/."""

import subprocess
import sys
from functools import cache
from pathlib import Path

_REQUIREMENTS = Path(__file__).parent / "requirements"


class Missing(Exception):
    """A system cannot run on this machine."""


def pins(name: str) -> dict[str, str]:
    return dict(line.split("==") for line in (_REQUIREMENTS / f"{name}.txt").read_text().split())


@cache
def python_of(name: str | None, folder: Path) -> Path:
    if name is None:
        return Path(sys.executable)
    requirements, home = _REQUIREMENTS / f"{name}.txt", folder.absolute() / name
    python, installed = home / "bin" / "python", home / "installed.txt"
    if not installed.exists() or installed.read_text() != requirements.read_text():
        print(f"installing {name} in {home}", file=sys.stderr, flush=True)
        if not python.exists():
            _run(sys.executable, "-m", "venv", home)
        _run(python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--requirement", requirements)
        installed.write_text(requirements.read_text())
    return python


def _run(*command: object) -> None:
    done = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        raise Missing("could not be installed: " + done.stdout.strip().rpartition("\n")[2])
