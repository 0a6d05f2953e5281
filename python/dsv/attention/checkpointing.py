"""Keeps attention's results from a checkpointed region's first run, for its second.

PyTorch offers an operator no way to ask which region it runs in, so this looks at the saved-tensor
hooks, and for reentrant checkpointing at the stack. A region that it does not recognise simply
computes attention again. Results live no longer than the region's autograd graph.
"""

import inspect
from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from typing import NamedTuple
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction, _CheckpointFrame

Result = tuple[Tensor, Tensor]
"""Attention's output, and the ticket for its backward pass."""

# By region, then by block, in the order of the calls.
_kept: WeakKeyDictionary[object, dict[Hashable, deque[Result]]] = WeakKeyDictionary()


class Regions(NamedTuple):
    first_runs: list[object]
    second_run: object | None

    def run_once(self, block: Hashable, attend: Callable[[], Result]) -> Result:
        waiting = _kept.get(self.second_run, {}).get(block) if self.second_run else None
        output, ticket = waiting.popleft() if waiting else attend()
        for region in self.first_runs:
            # A copy, since the model or a compiled graph may write over the output.
            _kept.setdefault(region, defaultdict(deque))[block].append((output.clone(), ticket))
        return output, ticket


def enclosing_regions() -> Regions:
    first_runs, second_run = _reentrant_regions()
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    pack = inspect.unwrap(hooks[0]) if hooks else None
    if getattr(pack, "__module__", None) != _CheckpointFrame.__module__:
        return Regions(first_runs, second_run)
    for cell in getattr(pack, "__closure__", None) or ():
        held = cell.cell_contents
        if isinstance(held, _CheckpointFrame):
            first_runs.append(held)
        elif isinstance(held, ref) and isinstance(region := held(), _CheckpointFrame):
            # A run may stop early, so the results go to this one alone, whose hook stands for it.
            second_run = pack
            if region in _kept:
                _kept[second_run] = _kept.pop(region)
    return Regions(first_runs, second_run)


def _reentrant_regions() -> Regions:
    outermost = []
    frame = inspect.currentframe()
    while frame and frame.f_code is not CheckpointFunction.backward.__code__:
        if frame.f_code is CheckpointFunction.forward.__code__:
            outermost = [frame.f_locals["ctx"]]
        frame = frame.f_back
    return Regions(outermost, frame.f_locals["ctx"] if frame else None)
