"""The dashboard's queries, in a real Prometheus."""

import json
import re
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path
from string import Template
from urllib.error import HTTPError, URLError
from urllib.parse import urlencode
from urllib.request import urlopen

import pytest

import batchfeed as bf
from tests.support.staging import NUMBER, TOKENS

pytestmark = pytest.mark.skipif(shutil.which("prometheus") is None, reason="needs prometheus")

DASHBOARD = json.loads((Path(__file__).parents[2] / "docker/monitoring/grafana/dashboards/batchfeed.json").read_text())


class Prometheus:
    def __init__(self, folder, server, labels):
        folder.mkdir()
        target = {"targets": [f"127.0.0.1:{server.port}"], "labels": labels}
        job = {"job_name": "any-name", "scrape_interval": "500ms", "static_configs": [target]}
        (folder / "config").write_text(json.dumps({"scrape_configs": [job]}))
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._address = f"127.0.0.1:{probe.getsockname()[1]}"
        flags = "--config.file=config", "--storage.tsdb.path=data", f"--web.listen-address={self._address}"
        self.process = subprocess.Popen(["prometheus", *flags, "--log.level=error"], cwd=folder)

    def query(self, expression):
        """The labels of each series. There are none while it starts."""
        assert self.process.poll() is None
        try:
            with urlopen(f"http://{self._address}/api/v1/query?{urlencode({'query': expression})}") as answer:
                return [series["metric"] for series in json.load(answer)["data"]["result"]]
        except HTTPError as error:
            with error:
                assert error.code == 503, error.read()
        except URLError:
            pass
        return []


def test_every_panel_has_data_and_keeps_containers_apart_under_prometheus_operator_too(own_server, tmp_path):
    server = own_server()
    with bf.Client(server.url) as client, ExitStack() as stack:
        for container in ("one", "two"):
            spec = {"capacity": 9, "min_after_dequeue": 1, "max_bytes": 999}
            client.create_queue("q", container=container, components=TOKENS, **spec)
            pacing = bf.Pacing(groups_per_version=1, max_lag=0)
            paced = client.create_queue("paced", container=container, components=NUMBER, pacing=pacing)
            with paced.reserve() as ticket:
                ticket.put({"x": [1]})
            with paced.batches(groups=1, consumer="run") as stream:
                next(stream)
        # The operator gives each target the label `container`, with the name of the pod's container.
        targets = {"container": {}, "exported_container": {"container": "server"}}
        started = {label: Prometheus(tmp_path / label, server, labels) for label, labels in targets.items()}
        for prometheus in started.values():
            stack.enter_context(prometheus.process)
            stack.callback(prometheus.process.kill)
        for label, prometheus in started.items():
            while not prometheus.query("count_over_time(batchfeed_queues[1m]) > 2"):
                time.sleep(0.1)
            check_panels(prometheus, label)


def check_panels(prometheus, label):
    finds_label = DASHBOARD["templating"]["list"][0]["query"]
    assert prometheus.query(re.fullmatch(r"query_result\((.*)\)", finds_label)[1]) == [{"name": label}]
    for target in (target for panel in DASHBOARD["panels"] for target in panel["targets"]):
        for chosen, expected in [(".*", {"one", "two"}), ("two", {"two"})]:
            values = {"label": label, "container": chosen, "queue": ".*", "__rate_interval": "1m"}
            series = prometheus.query(Template(target["expr"]).substitute(values))
            in_legend = set(re.findall(r"{{(\w+)}}", Template(target["legendFormat"]).substitute(values)))
            assert series, target
            assert all(in_legend <= labels.keys() for labels in series), target
            assert "queue" not in in_legend or {labels[label] for labels in series} == expected, target
