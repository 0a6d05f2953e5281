"""`cmake --install` and `dsv doctor`."""

import json
import subprocess

import pytest

from tests.support.programs import BIN, ROOT, read_metrics


@pytest.fixture
def installed(programs):
    """`programs`, running an installation that has been moved since it was made."""
    first, second = programs.folder / "first", programs.folder / "moved here"
    subprocess.run(
        ["cmake", "--install", BIN.parent, "--prefix", first], check=True, capture_output=True
    )
    programs.bin = first.rename(second) / "bin"
    return programs


def test_an_installation_trains_without_the_checkout(installed, demo_videos):
    for path in installed.bin.parent.rglob("*"):
        assert not path.resolve().is_relative_to(ROOT), path
    for program in installed.bin.iterdir():
        libraries = subprocess.run(["ldd", program], check=True, capture_output=True, text=True)
        assert f"{ROOT}/" not in libraries.stdout
    installed.dsv(
        "train", demo_videos, "--out", "run", "--steps", 3, "--frames", 8, "--size", "32x32"
    )
    assert len(read_metrics(installed.folder / "run")) == 3


def test_doctor_finds_what_is_broken(installed, start_cluster):
    def checks(code):
        report = installed.dsv("doctor", "--json", code=code).stdout
        return {check["name"]: check for check in json.loads(report)["checks"]}

    cluster = start_cluster(1)
    healthy = checks(0)
    assert {"GPUs", "driver", "NCCL", "shared memory"} <= healthy.keys()
    assert healthy["coordinator"]["detail"] == f"{cluster.address}, with 1 worker ready"

    cluster.coordinator.kill()
    for link in ("venv", "libtorch"):
        (installed.bin.parent / "lib" / "dsv" / link).unlink()
    failed = {name for name, check in checks(1).items() if check["status"] == "failed"}
    assert failed == {"dsv-trainer", "Python", "coordinator"}
