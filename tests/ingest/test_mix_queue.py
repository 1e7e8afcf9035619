import pytest

import batchfeed as bf
from batchfeed import errors
from tests.support.staging import NUMBER


def test_a_running_mixs_queue_takes_no_other_records_by_any_way_even_when_full_or_restarted(own_server, tmp_path):
    (tmp_path / "more.jsonl").write_text('{"x": 9}\n')
    server = own_server("--data-root", tmp_path)
    with bf.Client(server.url) as client:
        client.create_queue("a", components=NUMBER).enqueue_many({"x": range(5)})
        mix = client.create_mix("m", {"a": 1}, capacity=2)

        def write():
            with mix.writer() as writer:
                writer.put({"x": 9})

        ways = [
            lambda: mix.enqueue({"x": 9}),
            lambda: mix.enqueue_group({"x": [9]}),
            write,
            lambda: client.create_source("s", files="more.jsonl", queue="m"),
        ]
        for is_restarted in (False, True):
            if is_restarted:
                server.stop(), server.start()
            for way in ways:
                with pytest.raises(errors.InvalidArgument, match="that of a running mix"):
                    way()
        assert [mix.dequeue()["x"] for _ in range(5)] == list(range(5))
