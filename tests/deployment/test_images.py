"""The two images, each of which installs a Debian package on a clean system, and Compose."""

import json
import shutil

import pytest

from tests.support.images import run
from tests.support.programs import ROOT, read_metrics

pytestmark = pytest.mark.root


def test_the_coordinator_image_is_unprivileged_and_has_no_python(images):
    assert images.run("coordinator", "id", "-u") == "10001"
    assert images.run("coordinator", "dsv-coordinator", "--version").startswith("dsv-coordinator")
    assert not (images.root_of("coordinator") / "usr/bin/python3").exists()


def test_the_worker_image_trains_on_videos(images, demo_videos, tmp_path):
    shutil.copytree(demo_videos, tmp_path / "clips").chmod(0o755)
    tmp_path.chmod(0o777)
    assert images.run("worker", "id", "-u") == "10001"
    assert not (images.root_of("worker") / "src").exists()
    images.run("worker", "dsv", "doctor")
    train = ("dsv", "train", "/data/clips", "--out", "/data/run", "--workers", 2, "--steps", 5)
    images.run("worker", *train, options=("--volume", f"{tmp_path}:/data"))
    assert len(read_metrics(tmp_path / "run")) == 5


def test_compose_accepts_its_files_and_finds_all_that_they_mount(tmp_path):
    for folder in ("docker", "deploy", "scripts"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("secrets"))
    run(tmp_path / "docker" / "init", tmp_path / "my storage")
    files = ("-f", "compose.yaml", "-f", "compose.gpu.yaml")
    config = json.loads(
        run("docker-compose", *files, "config", "--format=json", cwd=tmp_path / "docker")
    )

    assert f"--root={tmp_path}/my storage" in config["services"]["coordinator"]["command"]
    assert config["services"]["worker"]["image"] == f"dsv-worker:{run(ROOT / 'scripts/version')}"
    volumes = [volume for service in config["services"].values() for volume in service["volumes"]]
    paths = [volume["source"] for volume in volumes if volume["type"] == "bind"]
    paths += [secret["file"] for secret in config["secrets"].values()]
    assert [path for path in paths if not (tmp_path / path).exists()] == []
