import re
import subprocess
import sys
from pathlib import Path

from tests.support.server import clean_environment


def test_the_trainer_learns_the_shapes(server):
    example = Path(__file__).parents[2] / "examples" / "image_trainer.py"
    output = subprocess.check_output(
        [sys.executable, example], env=clean_environment(BATCHFEED_URL=server.url), text=True
    )
    assert float(re.search(r"test accuracy (\S+)", output)[1]) > 0.9
    assert "taken for a cross" in output
