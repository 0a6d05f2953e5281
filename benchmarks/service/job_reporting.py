"""Times what dsv.job adds to each step of a script, on rank 0.

Submit it as a job's program, or run it under torchrun:

    program: {command: [python, benchmarks/service/job_reporting.py]}
    parallel: {ranks: 2}
    steps: 100
"""

import statistics
import tempfile
import time

from torch import distributed

import dsv.job

STEP_SECONDS = 0.2


def main() -> None:
    distributed.init_process_group("gloo")
    with tempfile.TemporaryDirectory() as folder:
        job = dsv.job.connect(output=folder, steps=100)
        metrics = {f"metric/{index}": index / 3 for index in range(8)}
        added, worked_until = [], None
        for _ in job.steps():
            if worked_until is not None:
                added.append(time.perf_counter() - worked_until)
            time.sleep(STEP_SECONDS)
            distributed.barrier()  # This synchronises the ranks, like a gradient all-reduce.
            worked_until = time.perf_counter()
            job.report(loss=0.5, **metrics)
            _ = job.should_save
    if distributed.get_rank() == 0:
        median, mean = 1e3 * statistics.median(added), 1e3 * statistics.mean(added)
        print(f"dsv.job adds {median:.2f} ms to the median step, and {mean:.2f} ms on average")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
