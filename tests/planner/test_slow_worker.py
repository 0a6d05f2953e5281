"""A live job on two CPU workers, one of which is slowed from outside."""

import contextlib
import os
import signal
import statistics
import threading
import time

from tests.support.programs import read_metrics, wait_until


@contextlib.contextmanager
def slowed(pid):
    """Lets the process run a fifteenth of the time: less than a busy machine gives others."""
    done = threading.Event()

    def throttle():
        while not done.is_set():
            os.kill(pid, signal.SIGSTOP)
            time.sleep(0.028)
            os.kill(pid, signal.SIGCONT)
            time.sleep(0.002)

    thread = threading.Thread(target=throttle)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def share_of(layout, rank):
    """The share of the dense heads' work that a rank has."""
    items = [item for block in layout["blocks"] for item in block["items"]]
    sizes = [(item["rank"], item["query_end"] - item["query_begin"]) for item in items]
    return sum(size for owner, size in sizes if owner == rank) / sum(size for _, size in sizes)


def test_work_moves_off_a_slow_worker(programs, start_cluster, small_job):
    cluster = start_cluster(2)
    keys = ["attention=dense", "parallel.ranks=2", "model.heads=4", "model.patch_size=[1,2,2]"]
    job = cluster.submit(small_job, "--steps", 1_000_000, *(f"--set={key}" for key in keys))
    wait_until(lambda: cluster.step(job), "a step")
    stored = cluster.job(job)
    slow_rank = [placement["worker_id"] for placement in stored["placements"]].index("w1")
    (trainer,) = [pid for pid, name in cluster.workers[1].family().items() if name == "dsv-trainer"]

    def relieving_layout():
        time.sleep(0.5)
        layout = programs.query("sparsity", job)["layout"]
        measured = "measured_after" in layout.get("effect", {})
        return layout if measured and share_of(layout, slow_rank) < 0.35 else None

    with slowed(trainer):
        slowed_from = cluster.step(job) + 1
        layout = wait_until(relieving_layout, "a layout that spares the slow rank")
        steps = read_metrics(stored["spec"]["output"])[slowed_from:]

    assert f"rank {slow_rank} measures" in layout["effect"]["reason"]
    assert int(layout["version"]) in {step["layout_version"] for step in steps}
    print(f"the slow rank keeps {share_of(layout, slow_rank):.0%} of attention")
    for version in sorted({step["layout_version"] for step in steps}):
        seconds = [step["step_seconds"] for step in steps if step["layout_version"] == version]
        print(f"layout {version}: {len(seconds)} steps, median {statistics.median(seconds):.3f} s")
