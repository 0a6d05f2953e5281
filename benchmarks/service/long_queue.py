"""Measures the coordinator's memory and a dashboard poll's size, with a long queue and a huge job.

Usage: python -m benchmarks.service.long_queue [JOBS [CLIPS]]
"""

import contextlib
import json
import re
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.service.recovery import start_daemon
from dsv import Client


def write_data(folder: Path, clips: int) -> Path:
    """Writes a manifest of format 1, which has no summary and is the coordinator's worst case."""
    folder.mkdir()
    (folder / "clip").touch()
    head = {"format": "dsv-prepared", "format_version": 1, "space": "pixel", "channels": 3}
    head |= {"text_dim": 8, "text_tokens": 8, "empty_text": "clip"}
    clip = {"source": "a.mp4", "caption": "a caption " * 20, "file": "clip", "split": "train"}
    listed = ",".join([json.dumps(clip | {"shape": [3, 16, 64, 64]})] * clips)
    (folder / "manifest.json").write_text(f'{json.dumps(head)[:-1]}, "clips": [{listed}]}}')
    return folder


def peak_megabytes(pid: int) -> int:
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return round(int(kibibytes) * 1024 / 1e6)


def measure(folder: Path, stack: contextlib.ExitStack, jobs: int, clips: int) -> dict[str, float]:
    flags = (f"--state-dir={folder}", "--listen=127.0.0.1:0", f"--max-open-jobs={jobs + 1}")
    coordinator, addresses = start_daemon(folder, stack, "dsv-coordinator", *flags)
    small = {"data": write_data(folder / "small", 1), "samples.prompts": ["a prompt " * 50] * 2}
    with Client(addresses["grpc"]) as client, ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda index: client.submit(small | {"name": str(index)}), range(jobs)))
        queued = peak_megabytes(coordinator.pid)
        client.submit({"data": write_data(folder / "huge", clips)})
    start = time.monotonic()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(addresses["dashboard"] + "api/cluster") as response:
        poll = response.read()
    return {
        "jobs": json.loads(poll)["waiting"]["total"],
        "peak_megabytes_with_the_queue": queued,
        "peak_megabytes_with_the_huge_job": peak_megabytes(coordinator.pid),
        "poll_bytes": len(poll),
        "poll_seconds": round(time.monotonic() - start, 3),
    }


def main(jobs: int = 10_000, clips: int = 1_000_000) -> None:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        print(json.dumps(measure(Path(folder), stack, jobs, clips), indent=2))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
