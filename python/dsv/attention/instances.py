"""The C++ attention objects behind one module, and the state that they share."""

from typing import Any, TypeAlias

import torch
from torch import Tensor, distributed

from dsv.libraries import load_libraries

load_libraries()

State = dict[str, Tensor]
Kind = tuple[torch.device, torch.dtype]
Group: TypeAlias = "distributed.ProcessGroup | None"
Instance: TypeAlias = Any
"""A torch.classes.dsv.SelfAttention, which has no Python type."""

_NOT_MEASURED = -1.0


class Instances:
    """Makes a C++ object for each device and dtype that tensors arrive in.

    One object, the "learner", collects each step's statistics and owns the state. The other objects
    use a copy of that state, so a pass in another dtype does not disturb the current step.
    """

    def __init__(
        self, sizes: dict[str, int], settings: dict[str, str], context_group: Group, state: State
    ) -> None:
        """Starts untrained if `state` is empty. Raises on bad settings or another model's state."""
        if state and not {"dense_above", "steps_done"} <= state.keys():
            raise ValueError(f"the keys {sorted(state)} are not a SparseAttention's state")
        self._sizes = sizes
        self._settings = settings
        self._context_group = context_group
        self.steps_done = int(state.get("steps_done", 0))
        self.learner_kind: Kind | None = None
        self._by_kind: dict[Kind, Instance] = {}
        self._up_to_date: set[Kind] = set()
        # The state as it was loaded. The first step that learns replaces it with the learner's.
        self._loaded: State | None = state
        self._loaded_threshold = float(state.get("dense_above", _NOT_MEASURED))
        self._thresholds: dict[Kind, float] = {}
        self._timed_by_all = False

        # This CPU object validates the state, and is used until the first tensors arrive.
        cpu = (torch.device("cpu"), torch.float32)
        self._on_cpu = self._make(cpu, None, None, times_kernels=False)
        self._load(self._on_cpu, self._learnt_state())
        self.state_names = [*self._on_cpu.state(), "dense_above", "steps_done"]

    @property
    def has_learnt(self) -> bool:
        return self._loaded is None or self._loaded_threshold != _NOT_MEASURED

    def of_kind(self, kind: Kind) -> Instance:
        if kind not in self._by_kind:
            self._by_kind[kind] = self._make(kind, self._context_group, self._context_group)
        if kind not in self._up_to_date:
            self._load(self._by_kind[kind], self._learnt_state())
            self._up_to_date.add(kind)
        return self._by_kind[kind]

    def current(self) -> Instance:
        """Returns an object whose stage and per-head densities are up to date."""
        kind = self.learner_kind or next(iter(self._by_kind), None)
        return self._on_cpu if kind is None else self.of_kind(kind)

    def learn_in(self, kind: Kind) -> None:
        """Makes `kind`'s object the learner. The old learner's pending statistics are lost."""
        self.of_kind(kind)
        if self.learner_kind is not None:
            del self._by_kind[self.learner_kind]
            self._up_to_date.remove(self.learner_kind)
        self.learner_kind, self._timed_by_all = kind, False

    def end_step(self, group: Group) -> tuple[dict[str, float], bool, list[str], list[str]]:
        """Returns the step's metrics, whether work was rebalanced, the notes and the warnings."""
        assert self.learner_kind is not None
        figures, rebalanced, notes, warnings = self.current().end_step(_boxed(group))
        self._loaded, self._up_to_date = None, {self.learner_kind}
        self.count_step()
        return figures, rebalanced, notes, warnings

    def add_check(self, cosine: float, group: Group) -> float | None:
        """Records a measured gradient cosine, and returns the target cosine if there is one."""
        target: float | None = self.current().add_check(cosine, _boxed(group))
        return target

    def count_step(self) -> None:
        self.steps_done += 1
        for instance in (self._on_cpu, *self._by_kind.values()):
            instance.begin_step(self.steps_done + 1)

    @property
    def has_own_timings(self) -> bool:
        """Whether the learner's timed `dense_above` may differ between context groups."""
        fixed = "dense_above" in self._settings or self.learner_kind in self._thresholds
        return not fixed and not self._timed_by_all

    def share_timings(self, group: Group) -> None:
        """Rebuilds the learner, so that all the ranks of `group` use the same kernel timings."""
        assert self.learner_kind is not None
        learner = self._make(self.learner_kind, group, self._context_group)
        self._load(learner, self._learnt_state())
        self._by_kind[self.learner_kind], self._timed_by_all = learner, True

    def state(self) -> State:
        """Returns the state. Its names, shapes and dtypes are fixed, so it can load in place."""
        if self._loaded is None:
            state, threshold = self.current().state(), self.current().dense_above()
        else:
            state, threshold = self._on_cpu.state(), self._loaded_threshold
            # Prefer the loaded tensors, since the CPU object may choose another query group size.
            state |= {
                name: tensor
                for name, tensor in self._loaded.items()
                if name in state and tensor.shape == state[name].shape
            }
        return {name: tensor.to(torch.float64, copy=True) for name, tensor in state.items()} | {
            "dense_above": torch.tensor(threshold, dtype=torch.float64, device="cpu"),
            "steps_done": torch.tensor(self.steps_done, device="cpu"),
        }

    def _learnt_state(self) -> State:
        if self._loaded is not None:
            return self._loaded if self.has_learnt else {}
        assert self.learner_kind is not None
        state: State = self._by_kind[self.learner_kind].state()
        return state

    def _make(
        self, kind: Kind, all_ranks: Group, context: Group, times_kernels: bool = True
    ) -> Instance:
        # A resumed run keeps its `dense_above`, the density above which a head runs dense. A later
        # move to another device or dtype measures that threshold again.
        if self._loaded is not None and self.has_learnt:
            self._thresholds[kind] = self._loaded_threshold
        known = {"dense_above": str(self._thresholds[kind])} if kind in self._thresholds else {}
        like = torch.empty(0, device=kind[0], dtype=kind[1])
        return torch.classes.dsv.SelfAttention(
            self._sizes,
            known | self._settings,
            like,
            _boxed(all_ranks),
            _boxed(context),
            times_kernels,
        )

    def _load(self, instance: Instance, state: State) -> None:
        if state:
            instance.load_state(state)
        instance.begin_step(self.steps_done + 1)


def _boxed(group: Group) -> torch.ScriptObject | None:
    return None if group is None else group.boxed()
