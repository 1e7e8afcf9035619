import ast
import inspect
import subprocess
import sys

import batchfeed as bf


def test_every_public_name_loads():
    assert set(bf.__all__) == {*bf._MODULES, "errors"}
    for name in bf._MODULES:
        assert getattr(bf, name).__name__ == name


def test_type_checkers_see_every_public_name_in_its_own_module():
    imports = [node for node in ast.walk(ast.parse(inspect.getsource(bf))) if isinstance(node, ast.ImportFrom)]
    seen = {name.name: node.module for node in imports for name in node.names if name.asname == name.name}
    assert seen == {"errors": "batchfeed"} | {name: f"batchfeed.{module}" for name, module in bf._MODULES.items()}


def test_a_name_loads_only_what_it_needs():
    program = "import sys, batchfeed as bf; assert 'numpy' not in sys.modules; bf.Client; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert "batchfeed.client.clients" in loaded
    assert not {"fastapi", "aiohttp", "pyarrow", "PIL", "scipy", "google.protobuf", "batchfeed.engine"} & {*loaded}
