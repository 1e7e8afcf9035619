from hashlib import sha256
from pathlib import Path

HERE = Path(__file__).parent


def test_no_pinned_file_has_changed():
    pinned = {name: digest for digest, name in map(str.split, (HERE / "SHA256SUMS").read_text().splitlines())}
    found = {
        path.relative_to(HERE).as_posix(): sha256(path.read_bytes()).hexdigest()
        for path in HERE.rglob("*")
        if path.is_file() and path.name != "SHA256SUMS"
    }
    # Tools leave caches and hidden files of their own.
    found = {
        name: digest
        for name, digest in found.items()
        if name in pinned or not ("__pycache__" in name or "/." in f"/{name}")
    }
    assert found == pinned, "tests/promises/README.md says when these files may change"
