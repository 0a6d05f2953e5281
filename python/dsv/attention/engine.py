"""The C++ attention, made for the device and type of the first tensors that arrive."""

import copy
import logging
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed

from dsv.attention.report import HeadReport, StepReport
from dsv.attention.shards import Shard, make_shard
from dsv.attention.step_watch import StepWatch
from dsv.attention.token_order import TokenSequence

_logger = logging.getLogger("dsv.attention")
_SelfAttention = torch.classes.dsv.SelfAttention
_NOT_MEASURED = -1.0

State = dict[str, Tensor]
Kind = tuple[torch.device, torch.dtype]


class Call(NamedTuple):
    """One block's attention. Tensors are [batch, this rank's tokens, heads, head_dim]."""

    block: int
    query: Tensor
    key: Tensor
    value: Tensor
    sizes: list[int]
    """The grid's frames, height and width, and the count of global tokens."""
    global_mask: Tensor | None
    noise_level: Tensor | None


class Engine:
    _first_block: int | None
    _has_stepped: bool
    _watch: StepWatch

    def __init__(
        self,
        sizes: dict[str, int],
        settings: dict[str, str],
        context_group: "distributed.ProcessGroup | None",
    ) -> None:
        self._sizes = sizes
        self._settings = settings
        self.context_group = context_group
        self.force_dense = False
        self.frozen = False
        self._trains_in_training_mode = False
        self.load_state({})

    def shard(self, sequence: TokenSequence, in_token_order: bool, device: torch.device) -> Shard:
        group = self.context_group
        rank, ranks = (0, 1) if group is None else (group.rank(), group.size())
        tokens = sequence.video_tokens + sequence.global_tokens
        counts = _SelfAttention.shard_sizes(self._sizes, self._settings, device, tokens, ranks)
        return make_shard(sequence, tuple(counts), rank, in_token_order, device)

    def learns_from(self, block: int, training: bool, has_gradients: bool) -> bool:
        """Whether the predictors should learn from a call, which is hereby counted."""
        if self.frozen:
            return False
        self._trains_in_training_mode |= training and has_gradients
        # from_pretrained leaves a model in eval mode, and many loops train it so.
        learns = training or (has_gradients and not self._trains_in_training_mode)
        if learns and self._first_block is None:
            self._first_block = block
        if learns and has_gradients and block == self._first_block:
            self._watch.count_training_pass()
        return learns

    def forward(self, call: Call, learn: bool) -> tuple[Tensor, Any]:
        """The output, and the record whose `backward` gives the gradients."""
        if self._kind != (kind := (call.query.device, call.query.dtype)):
            self._bind(kind)
        output, record = self._attention.forward(*call, learn, self.force_dense)
        return output, record

    def observe(
        self, block: int, query: Tensor, key: Tensor, value: Tensor, grid: list[int]
    ) -> None:
        self.learns_from(block, training=True, has_gradients=False)
        if self._kind != (kind := (query.device, query.dtype)):
            self._bind(kind)
        self._attention.observe(block, query, key, value, grid)

    def step(self, group: "distributed.ProcessGroup | None") -> StepReport:
        if self._attention is None:
            raise RuntimeError("SparseAttention.step came before any forward pass")
        if group is None and distributed.is_available() and distributed.is_initialized():
            group = distributed.group.WORLD
        figures, rebalanced, notes, problems = self._attention.end_step(_boxed(group))
        self._steps_done += 1
        self._attention.begin_step(self._steps_done + 1)
        if group is not None and not self._has_stepped:
            self._agree_on_threshold(group)
        if self._first_block is None and not self._attention.sparse():
            problems.append(
                "attention stays dense: its predictors had nothing to learn from in this step, "
                "which made no forward pass in training mode"
            )
        self._has_stepped, self._first_block = True, None
        self._watch = StepWatch(passes_matter=False)

        for note in notes:
            _logger.info(note)
        for problem in problems:
            warnings.warn(problem, stacklevel=3)
        heads, width = [HeadReport(*head) for head in self._attention.heads()], self._sizes["heads"]
        return StepReport(
            stage="sparse" if self._attention.sparse() else "dense",
            heads=[heads[first : first + width] for first in range(0, len(heads), width)],
            rebalanced=rebalanced,
            **figures,
        )

    def sparse(self) -> bool:
        attention = self._on_cpu(self._stored) if self._attention is None else self._attention
        return bool(attention.sparse())

    def state(self) -> State:
        """Names, shapes and types never change, so that a checkpoint can be read in place."""
        if self._attention is not None:
            state, threshold = self._attention.state(), self._attention.dense_above()
        else:
            state = self._on_cpu(self._stored).state()
            threshold = float(self._stored.get("dense_above", _NOT_MEASURED))
            # The CPU would have chosen its own group size.
            state |= {
                name: tensor
                for name, tensor in self._stored.items()
                if name in state and tensor.shape == state[name].shape
            }
        return {name: tensor.to(torch.float64, copy=True) for name, tensor in state.items()} | {
            "dense_above": torch.tensor(threshold, dtype=torch.float64, device="cpu"),
            "steps_done": torch.tensor(self._steps_done, device="cpu"),
        }

    def load_state(self, state: State) -> None:
        """An empty state starts afresh. Bad settings or another model's state are refused."""
        if state and not {"dense_above", "steps_done"} <= state.keys():
            raise ValueError(f"the keys {sorted(state)} are not a SparseAttention's state")
        self.state_names: list[str] = [*self._on_cpu(state).state(), "dense_above", "steps_done"]
        never_ran = not state or state["dense_above"] == _NOT_MEASURED
        self._stored = {} if never_ran else state
        self._steps_done = 0 if never_ran else int(state["steps_done"])
        self._attention: Any = None
        self._kind: Kind | None = None
        self._thresholds: dict[Kind, float] = {}
        self._has_stepped = False
        self._first_block = None
        self._watch = StepWatch(passes_matter=True)

    def _on_cpu(self, state: State) -> Any:  # noqa: ANN401 (a TorchScript class has no Python type)
        like = torch.empty(0, device="cpu", dtype=torch.float32)
        attention = _SelfAttention(self._sizes, self._settings, like, None, False)
        if state:
            attention.load_state(state)
            attention.begin_step(int(state["steps_done"]) + 1)
        return attention

    def _bind(self, kind: Kind) -> None:
        # A resumed run keeps its threshold; a move to a new device or type measures anew.
        if self._stored:
            self._thresholds[kind] = float(self._stored["dense_above"])
        state = self._stored if self._attention is None else self._attention.state()
        known = {"dense_above": str(self._thresholds[kind])} if kind in self._thresholds else {}
        like = torch.empty(0, device=kind[0], dtype=kind[1])
        group = _boxed(self.context_group)
        attention = _SelfAttention(self._sizes, known | self._settings, like, group, True)
        if state:
            attention.load_state(state)
        attention.begin_step(self._steps_done + 1)
        self._thresholds[kind] = attention.dense_above()
        self._attention, self._stored, self._kind = attention, {}, kind

    def _agree_on_threshold(self, group: "distributed.ProcessGroup") -> None:
        """Each context group has timed its own kernels, but all must hold one state."""
        assert self._kind is not None
        mine = self._thresholds[self._kind]
        lowest = torch.tensor(mine, dtype=torch.float64, device=self._kind[0])
        distributed.all_reduce(lowest, distributed.ReduceOp.MIN, group)
        if lowest.item() != mine:
            self._thresholds[self._kind] = lowest.item()
            self._bind(self._kind)

    def __getstate__(self) -> tuple[dict[str, object], State]:
        kept = ["_sizes", "_settings", "context_group", "force_dense", "frozen"]
        kept.append("_trains_in_training_mode")
        return {name: getattr(self, name) for name in kept}, self.state()

    def __setstate__(self, pickled: tuple[dict[str, object], State]) -> None:
        self.__dict__.update(pickled[0])
        self.load_state(pickled[1])

    def __deepcopy__(self, memo: dict[int, object]) -> "Engine":
        # A copy shares the process group, which cannot be copied.
        return copy.copy(self)


def _boxed(group: "distributed.ProcessGroup | None") -> torch.ScriptObject | None:
    return None if group is None else group.boxed()
