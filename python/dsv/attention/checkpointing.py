"""Makes attention give the same results when activation checkpointing reruns a region of a model.

Attention's results are kept from the region's first run, so attention is computed only once. They
are freed with the region's autograd graph. PyTorch does not tell an operator which region it is in,
so this module inspects the saved-tensor hooks or, for reentrant checkpointing, the stack.

Other checkpointing libraries compute attention again, with the settings of the first run.
"""

import contextlib
import inspect
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from typing import Generic, NamedTuple, TypeVar
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.utils.checkpoint import CheckpointFunction, _CheckpointFrame

from dsv.attention.pairing import paired

Result = tuple[Tensor, Tensor]
"""Attention's output, and a "ticket": a small tensor that owns what the backward pass needs."""

# The results of first runs, indexed by region and then by block, in the order of the calls.
_kept: WeakKeyDictionary[object, dict[Hashable, deque[Result]]] = WeakKeyDictionary()


_Value = TypeVar("_Value")
# Limits a setting's history. `step` clears it, but a loop that only samples never calls `step`.
_MOST_CHANGES = 4096


def is_recomputing() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


class ReplayedSetting(Generic[_Value]):
    """A setting that, during a backward pass, has the value that it had in the forward pass.

    Autograd numbers each thread's nodes in order of creation. Each change is recorded with the next
    node's number, so the number of the node being differentiated identifies the forward pass's
    value. This works with any checkpointing library.
    """

    def __init__(self, value: _Value) -> None:
        self.value = value
        # Each entry is the number of the first node after a change, and the value before it.
        self._changes: deque[tuple[int, _Value]] = deque(maxlen=_MOST_CHANGES)
        self._setting_thread = self._forward_thread = threading.get_ident()
        self._set_by_node: int | None = None

    def set(self, value: _Value) -> None:
        if is_recomputing():  # The checkpointed function changes the setting itself.
            self._set_by_node = _running_node()
        elif value != self.value:
            self._changes.append((torch._C._autograd._get_sequence_nr(), self.value))
            self._setting_thread = threading.get_ident()
        self.value = value

    def of_this_pass(self) -> _Value:
        node = _running_node()
        if node is None:
            self._forward_thread = threading.get_ident()
        elif node != self._set_by_node and self._forward_thread == self._setting_thread:
            return next((before for first, before in self._changes if node < first), self.value)
        return self.value

    def forget_changes(self) -> None:
        self._changes.clear()


def _running_node() -> int | None:
    """The number of the node that is being differentiated in the outermost backward pass.

    A reentrant checkpoint starts an inner pass, whose nodes are newer than the forward pass.
    """
    node = torch._C._current_autograd_node()
    if node is None:
        return None
    frame = inspect.currentframe()
    while frame:
        if frame.f_code is BackwardCFunction.apply.__code__:
            node = frame.f_locals["self"]
        frame = frame.f_back
    return int(node._sequence_nr())


class Regions(NamedTuple):
    first_runs: list[object]
    second_run: object | None

    def run_once(self, block: Hashable, attend: Callable[[], Result]) -> Result:
        waiting = _kept.get(self.second_run, {}).get(block) if self.second_run else None
        output, ticket = waiting.popleft() if waiting else attend()
        for region in self.first_runs:
            # The output is copied, since the model or a compiled graph may overwrite it.
            _kept.setdefault(region, defaultdict(deque))[block].append((output.clone(), ticket))
        return output, ticket


_keeps_nothing = threading.local()


@contextlib.contextmanager
def keeping_nothing() -> Iterator[None]:
    """Use this inside a checkpointed function, to save memory by recomputing attention as well."""
    before, _keeps_nothing.is_set = keeps_nothing(), True
    try:
        with paired():  # Both runs select their own keys, so that they select the same ones.
            yield
    finally:
        _keeps_nothing.is_set = before


def keeps_nothing() -> bool:
    return getattr(_keeps_nothing, "is_set", False)


def enclosing_regions() -> Regions:
    if keeps_nothing():
        return Regions([], None)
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
            # The second run may stop early, so its hook takes over the results and frees them.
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
