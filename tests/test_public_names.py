import subprocess
import sys

import batchfeed as bf


def test_every_public_name_loads():
    assert set(bf.__all__) == {*bf._MODULES, "errors"}
    for name in bf._MODULES:
        assert getattr(bf, name).__name__ == name


def test_a_name_loads_only_what_it_needs():
    program = "import sys, batchfeed as bf; assert 'numpy' not in sys.modules; bf.Client; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert "batchfeed.client.clients" in loaded
    assert not {"fastapi", "aiohttp", "pyarrow", "PIL", "scipy", "google.protobuf", "batchfeed.engine"} & {*loaded}
