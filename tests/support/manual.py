"""Runs the examples of a page of the manual, as a reader would."""

import re
import shutil
import subprocess
import sys

import pytest

from tests.support.server import clean_environment

BLOCK = re.compile(
    r"(?<!<!-- not run -->\n)^```(sh|python)\n(.*?)^```\n(?:```(?:text|json)\n(.*?)^```\n)?", re.S | re.M
)
SEPARATOR = "=== next block ==="


def script(language, blocks, address):
    if language == "python":
        if any("import torch" in code for code, _ in blocks):
            pytest.importorskip("torch", reason="needs PyTorch: run `make torch`")
        return [sys.executable, "-c", "".join(f"{code}print({SEPARATOR!r})\n" for code, _ in blocks)]
    if not all(map(shutil.which, ("bash", "curl", "jq"))):
        pytest.skip("needs bash, curl and jq")
    lines = [
        "set -euo pipefail",
        f'python() {{ "{sys.executable}" "$@"; }}',
        'batchfeed() { python -m batchfeed "$@"; }',
    ]
    for code, expected in blocks:
        # A block that shows no output must not hide an error; one that shows it may be about an error.
        lines += [
            f'curl() {{ command curl --noproxy "*" {"" if expected else "--fail"} "$@"; }}',
            code,
            f"echo '{SEPARATOR}'",
        ]
    return ["bash", "-c", "\n".join(lines).replace("localhost:8750", address)]


def check_examples(text, server, folder):
    """The blocks of one language run as one program in `folder`, and must print what the page shows."""
    for language in ("sh", "python"):
        if blocks := [(code, shown) for kind, code, shown in BLOCK.findall(text) if kind == language]:
            command = script(language, blocks, server.url.removeprefix("http://"))
            environment = clean_environment(BATCHFEED_URL=server.url)
            run = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
            assert (run.returncode, run.stderr) == (0, ""), f"exit status {run.returncode}:\n{run.stderr}"
            for (code, shown), printed in zip(blocks, run.stdout.split(SEPARATOR + "\n")[:-1], strict=True):
                assert not shown or printed == shown, f"{code}\nprinted\n{printed}\nbut the page shows\n{shown}"
