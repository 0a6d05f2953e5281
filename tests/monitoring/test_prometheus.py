"""The alert rules and the Grafana dashboard, against a real Prometheus and a running cluster."""

import json
import re
import shutil
import subprocess
import urllib.parse
import urllib.request
from pathlib import Path

import pytest

from tests.support.gpus import needs_cuda_build, use_fake_driver
from tests.support.programs import ROOT, wait_until

pytestmark = pytest.mark.skipif(
    not (shutil.which("prometheus") and shutil.which("promtool")),
    reason="needs `scripts/setup monitoring`",
)

ALERTS = ROOT / "deploy/prometheus/alerts.yaml"
GRAFANA = json.loads((ROOT / "deploy/grafana/dsv.json").read_text())


def promtool(*arguments, **options):
    result = subprocess.run(["promtool", *arguments], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr


def fetch(address):
    with urllib.request.urlopen(f"http://{address}") as response:
        return response.read().decode()


class Prometheus:
    def __init__(self, programs, targets):
        config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [str(ALERTS)],
            "scrape_configs": [{"job_name": "dsv", "static_configs": [{"targets": targets}]}],
        }
        (programs.folder / "prometheus.yaml").write_text(json.dumps(config))
        flags = ["--config.file=prometheus.yaml", "--storage.tsdb.path=prometheus"]
        process = programs.start(
            Path(shutil.which("prometheus")), *flags, "--web.listen-address=127.0.0.1:0"
        )
        process.wait_for_output("Server is ready")
        self.address = re.search(r"address=(127\.0\.0\.1:[1-9]\d*)", process.output)[1]

    def get(self, route, **parameters):
        query = urllib.parse.urlencode(parameters)
        return json.loads(fetch(f"{self.address}/api/v1/{route}?{query}"))["data"]

    def values(self, query):
        return [float(series["value"][1]) for series in self.get("query", query=query)["result"]]


def test_each_alert_fires_when_it_should_and_only_then():
    cases = Path(__file__).with_name("alerts_test.yaml")
    promtool("check", "rules", ALERTS)
    promtool("test", "rules", cases)
    tested = set(re.findall(r"alertname: (\w+)", cases.read_text()))
    assert tested == set(re.findall(r"alert: (\w+)", ALERTS.read_text()))


@needs_cuda_build
def test_every_query_has_data_from_a_running_cluster(programs, start_cluster, small_job):
    cluster = start_cluster(0)
    targets = [cluster.addresses["http"]]
    use_fake_driver(programs)
    # The job runs on the CPU workers; the third is there for its GPU's metrics.
    for name, device in [("w0", "cpu"), ("w1", "cpu"), ("w2", "gpu")]:
        _, addresses = programs.start_daemon(
            "dsv-worker",
            *("--coordinator", cluster.address, "--worker-id", name, "--device", device),
            *("--threads", 1, "--http-listen", "127.0.0.1:0"),
        )
        targets.append(addresses["http"])
    prometheus = Prometheus(programs, targets)
    # Only a job that holds a cosine reports the target that an alert reads.
    keys = json.loads(small_job.read_text())
    del keys["sparsity"]["density"]
    keys["sparsity"] |= {"gradient_cosine": 0.9, "check_every_steps": 5}
    small_job.write_text(json.dumps(keys))
    job = cluster.submit(small_job, "--steps", 1_000_000, "--set", "parallel.ranks=2")
    wait_until(lambda: cluster.step(job) > 5, "the sparse stage")

    for target in targets:
        promtool("check", "metrics", input=fetch(f"{target}/metrics"))
    wait_until(lambda: prometheus.values("up") == [1] * len(targets), "every target's scrape")

    panels = [target["expr"] for panel in GRAFANA["panels"] for target in panel.get("targets", [])]
    assert len(panels) > 20
    queries = [query.replace("$job_id", job) for query in panels]
    # The alerts' cases make up their series, so the names in the rules are checked here.
    queries += sorted(set(re.findall(r"dsv_\w+(?:\{[^{}]*\})?", ALERTS.read_text())))
    for query in queries:
        wait_until(lambda query=query: prometheus.values(query), f"data for {query}", seconds=120)

    (jobs,) = [each for each in GRAFANA["templating"]["list"] if each["name"] == "job_id"]
    series, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", jobs["query"]).groups()
    assert prometheus.get(f"label/{label}/values", **{"match[]": series}) == [job]
    assert 0 < prometheus.values("dsv_job_step")[0] <= cluster.step(job)
    assert prometheus.values('dsv_slots{device="cpu",state="held"}') == [2]

    (group,) = prometheus.get("rules")["groups"]
    assert {rule["health"] for rule in group["rules"]} == {"ok"}
    assert "firing" not in {rule["state"] for rule in group["rules"]}

    programs.dsv("cancel", job)
    wait_until(lambda: not prometheus.values("dsv_job_step"), "the ended job's series to go")
