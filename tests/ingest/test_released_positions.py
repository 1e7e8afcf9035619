"""Release 0.1.0 kept a position as a count of records. It is used only where the records are still counted alike."""

import asyncio

import pytest

from batchfeed.engine.registry import Service
from batchfeed.errors import Unavailable
from batchfeed.ingest.data_root import DataRoot
from batchfeed.ingest.reading import RecordStream
from batchfeed.ingest.sources.registry import Sources
from batchfeed.ingest.sources.state import SourceRepository
from batchfeed.schema.source import SourceSpec
from batchfeed.storage.budget import Budget
from batchfeed.storage.folder.storage import FolderStorage

TEXT = {"components": [{"name": "x", "dtype": "text"}]}


async def ended(folder, name, content, released=True, **options):
    """The source is stored as that release stored it, and then run."""
    (folder / name).write_bytes(content)
    service = Service(FolderStorage(folder / "data", Budget(2**30)))
    await service.start()
    sources = Sources(service, DataRoot(folder))
    spec = SourceSpec(files=name, queue="q", **{"queue_spec": TEXT} | options)
    stored = await sources._create("c", "s", spec)
    if released:
        changes = {"reading_rules": 1, "spec": stored.spec | {"quotes": True}}
        await SourceRepository(service.catalog).change(stored, lambda _: True, **changes)
    try:
        async with sources.running():
            await sources.put("c", "s", spec)
            while (info := await sources.info("c", "s")).state == "running":
                await asyncio.sleep(0.001)
        return info
    finally:
        await service.aclose()


@pytest.mark.parametrize(
    ("name", "content", "options", "records"),
    [
        ("a.tsv", b'n\tx\n1\t"a\n2\tb"\n3\tc\n', {}, 2),
        ("a.jsonl", b'{"x": "a"}\n{}\n{\n', {"on_error": "skip"}, 1),
        ("a.jsonl", b'{"x": "a"}\n{"x": 1}\n', {}, 2),
        ("a.jsonl", b'{"x": "a"}\n{"x": 1}\n', {"on_error": "skip"}, None),
        ("a.txt", b"a\ncaf\xe9\n", {"on_error": "skip"}, None),
        ("a.json", b'{"x": ["a", "b"]}', {}, None),
    ],
)
async def test_a_released_source_is_counted_as_it_was_or_fails(tmp_path, name, content, options, records):
    info = await ended(tmp_path, name, content, **options)
    if records is None:
        assert (info.state, info.records, "not read as batchfeed 0.1.0" in info.error.detail) == ("failed", 0, True)
    else:
        assert (info.state, info.records) == ("finished", records)


async def test_a_new_source_has_the_new_rules_and_waits_for_a_file_out_of_reach(tmp_path, monkeypatch):
    take, faults = RecordStream.__next__, [Unavailable("no answer")]

    def failing_once(stream):
        if faults:
            raise faults.pop()
        return take(stream)

    monkeypatch.setattr(RecordStream, "__next__", failing_once)
    info = await ended(tmp_path, "a.tsv", b'n\tx\n1\t"a\n2\tb"\n3\tc\n', released=False)
    assert (info.state, info.records) == ("finished", 3)


async def test_a_new_source_fails_at_a_key_beyond_its_survey(tmp_path, monkeypatch):
    monkeypatch.setattr("batchfeed.ingest.planning.SAMPLE_BYTES", 1)
    monkeypatch.setattr("batchfeed.formats.text.BLOCK_BYTES", 16)
    content = b'{"a": 1}\n' * 9 + b'{"a": 1, "b": 1}\n'
    info = await ended(tmp_path, "a.jsonl", content, released=False, queue_spec=None, survey_bytes=1)
    assert (info.state, info.records, "no component for 'b'" in info.error.detail) == ("failed", 9, True)
