"""Times and profiles a recipe's steps, for h3_lora.py and distill_cycle.py."""

import itertools
import re
import time
from collections import Counter

import torch
from torch._C._autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from dsv.recipes.batch import Batch
from dsv.recipes.trainer import Trainer

# With these keys, attention is sparse from the second step on, and makes no gradient checks.
SPARSE_AT_ONCE = {
    "steps": 10**6,
    "sparsity.max_dense_steps": 1,
    "sparsity.ramp_steps": 0,
    "sparsity.check_every_steps": 0,
    "sparsity.dense_above": 1,
}
# The predictors learn in one sparse step of this many, and the first sparse step is one of those.
LEARNING_PERIOD = 16
# A kernel belongs to the first part whose pattern is in its name.
PARTS = {
    "dense attention": "sdpa|flash|fmha|cudnn",
    "sparse attention": "hopper|portable|PrepareKernel|FinishKernel",
    "grouping and selection": "GroupKernel|SelectKernel|QueryMeans",
    "matrix products": "nvjet|gemm|cutlass|splitK|LowRank",
    "compiled kernels": "^triton",
    "copies to and from the host": "HtoD|DtoH",
    "other kernels": "",
}


class Steps:
    """Trains on one clip again and again."""

    def __init__(self, trainer: Trainer, batch: Batch) -> None:
        self.trainer = trainer
        self._batch = batch
        self._numbers = itertools.count(1)

    def take(self) -> float:
        """Takes a step, and returns its seconds."""
        synchronize = torch.get_device_module(self.trainer.mesh.device).synchronize
        synchronize()
        began = time.perf_counter()
        self.metrics, self.report = self.trainer.step(next(self._numbers), [self._batch])
        synchronize()
        return time.perf_counter() - began

    def profile(self, kernels: int = 24) -> None:
        """Takes a step, and prints the GPU's time in each part of it and in its longest kernels."""
        if self.trainer.mesh.device.type != "cuda":
            return
        with profile(activities=[ProfilerActivity.CUDA]) as run:
            seconds = self.take()
        by_name: Counter[str] = Counter()
        calls: Counter[str] = Counter()
        for event in run.profiler.kineto_results.events():
            if event.device_type() == DeviceType.CUDA:
                by_name[event.name()] += event.duration_ns()
                calls[event.name()] += 1
        by_part = Counter({"idle": round(seconds * 1e9) - by_name.total()})
        for name, nanoseconds in by_name.items():
            by_part[next(part for part in PARTS if re.search(PARTS[part], name))] += nanoseconds
        for part, nanoseconds in by_part.most_common():
            print(f"{nanoseconds / 1e6:9.1f} ms  {part}")
        for name, nanoseconds in by_name.most_common(kernels):
            print(f"{nanoseconds / 1e6:9.1f} ms  {calls[name]:5} x {name[:150]}", flush=True)


def mean_sparse_seconds(learning: float, others: float) -> float:
    return (learning + (LEARNING_PERIOD - 1) * others) / LEARNING_PERIOD
