"""Measures `dsv prepare`, and a job's start on a large prepared folder.

python benchmarks/service/prepare.py files 10000
python benchmarks/service/prepare.py million
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "python"))

from dsv.datasets.dataset import Dataset  # noqa: E402
from dsv.prepare import manifest, versions  # noqa: E402
from dsv.prepare.folder import PreparedFolder  # noqa: E402
from dsv.spool import DiskList  # noqa: E402

# A child inherits its parent's ru_maxrss, so it prints its own peak memory from /proc instead.
_PREPARE = (
    "import sys; from dsv.prepare.__main__ import main; status = main(sys.argv[1:]);"
    "print(open('/proc/self/status').read()); sys.exit(status)"
)


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float


def peak_megabytes(status: str) -> float:
    match = re.search(r"VmHWM:\s*(\d+)", status)
    return int(match[1]) / 1024 if match else 0


def prepare(*arguments: object) -> Cost:
    before, start = os.times(), time.monotonic()
    done = subprocess.run(
        [sys.executable, "-c", _PREPARE, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": str(ROOT / "python")},
        capture_output=True,
        text=True,
        check=True,
    )
    cpu_seconds = sum(os.times()[2:4]) - sum(before[2:4])
    return Cost(time.monotonic() - start, cpu_seconds, peak_megabytes(done.stdout))


def write_stills(folder: Path, count: int) -> Path:
    folder.mkdir()
    generator = np.random.default_rng(0)
    for number in range(count):
        pixels = generator.integers(0, 256, (16, 16, 3), np.uint8)
        Image.fromarray(pixels).save(folder / f"{number:07}.png")
        (folder / f"{number:07}.txt").write_text(f"picture number {number}")
    return folder


def measure_files(scratch: Path, count: int) -> None:
    source = write_stills(scratch / "clips", count)
    print(prepare(source, "--out", scratch / "data", "--size=16x16"))


def inflate(data: Path, count: int) -> None:
    """Lists a folder's few tensor files over and over, as `count` clips."""
    path = data / manifest.MANIFEST_NAME
    head, real = manifest.read_head(path) or {}, list(manifest.read_clips(path))

    def clips() -> Iterator[manifest.Clip]:
        for number in range(count):
            clip = real[number % len(real)].copy()
            clip["source"], clip["caption"] = f"{number}.mp4", f"{number} {'word ' * 30}"
            yield clip

    listed = DiskList(clips())
    del head["bytes"]
    head["summary"] = manifest.summarise_clips(listed)
    versions.publish(PreparedFolder(data), head, listed, Dataset("sidecars"))


def start_job(data: Path, run: Path) -> tuple[float, dict[str, float]]:
    """Returns the seconds to `dsv train`'s first step, and each process's peak memory in MB."""
    command = [
        f"{ROOT}/build/bin/dsv",
        "train",
        str(data),
        f"--out={run}",
        "--steps=100000",
        "--json",
    ]
    start = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout
        if not any("loss" in json.dumps(json.loads(line)) for line in process.stdout):
            sys.exit("the job took no step")
        seconds = time.monotonic() - start
        peaks, waiting = {}, [str(process.pid)]
        while waiting:
            folder = Path("/proc", waiting.pop())
            peaks[(folder / "comm").read_text().strip()] = peak_megabytes(
                (folder / "status").read_text()
            )
            waiting += [
                pid for file in folder.glob("task/*/children") for pid in file.read_text().split()
            ]
        process.terminate()
        process.communicate()
    return seconds, peaks


def measure_million(scratch: Path, count: int) -> None:
    data = scratch / "data"
    prepare(write_stills(scratch / "clips", 20), "--out", data, "--size=16x16")

    def start(name: str) -> None:
        seconds, peaks = start_job(data, scratch / name)
        sizes = ", ".join(f"{program} {peak:.0f}" for program, peak in sorted(peaks.items()))
        print(f"{name}: first step after {seconds:.1f} s; peak MB: {sizes}", flush=True)

    start("20 clips")
    inflate(data, count)
    start(f"{count} clips")
    shutil.rmtree(data / "versions")
    start(f"{count} clips without the index")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    measures = {"files": measure_files, "million": measure_million}
    parser.add_argument("case", choices=measures)
    parser.add_argument("clips", type=int, nargs="?", default=1_000_000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        measures[arguments.case](Path(scratch), arguments.clips)


if __name__ == "__main__":
    main()
