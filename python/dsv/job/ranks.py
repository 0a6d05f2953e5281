"""Collectives that keep a job's ranks in step. They use Gloo, so they never wait for a GPU."""

import os
import sys
from typing import Any, TypeVar

Value = TypeVar("Value")


class Ranks:
    def __init__(self) -> None:
        self.rank = int(os.environ.get("RANK", "0"))
        self.count = int(os.environ.get("WORLD_SIZE", "1"))
        self.first_on_node = os.environ.get("LOCAL_RANK", "0") == "0"
        self._group: Any = None
        # A single process may not use PyTorch at all, and importing it is slow.
        if self.count == 1 and "torch" not in sys.modules:
            return
        from torch import distributed

        if distributed.is_initialized():
            self.rank, self.count = distributed.get_rank(), distributed.get_world_size()
        elif self.count > 1:
            raise RuntimeError(
                f"there are {self.count} ranks, so torch.distributed.init_process_group must "
                "come before dsv.job.connect"
            )
        if self.count > 1:
            self._group = distributed.new_group(backend="gloo")

    def sum(self, numbers: list[float]) -> list[float]:
        if self.count == 1:
            return numbers
        import torch

        total = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        torch.distributed.all_reduce(total, group=self._group)
        return total.tolist()

    def wait(self) -> None:
        self.sum([0])

    def from_first(self, value: Value) -> Value:
        """Returns rank 0's value."""
        if self.count == 1:
            return value
        from torch import distributed

        box = [value]
        distributed.broadcast_object_list(box, 0, self._group)
        return box[0]
