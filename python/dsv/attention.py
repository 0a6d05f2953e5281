"""DSV's self-attention as a PyTorch module, for a training loop of your own.

The stages, predictors, profiles and budgets are the trainer's own C++ code. This file only routes
tensors to it and to the kernels.
"""

import dataclasses
import functools
import itertools
import logging
import warnings
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, distributed, nn
from torch.nn.functional import scaled_dot_product_attention

from dsv.libraries import load_library

load_library("dsv_kernels")
load_library("dsv_sparsity_ops")

_logger = logging.getLogger(__name__)
_Controller = torch.classes.dsv.Controller
_DENSE_HEAD = 0

Grid = tuple[int, int, int]
"""A clip's size in tokens: frames, height and width."""


@dataclass(frozen=True, kw_only=True)
class Sparsity:
    """The job file's `sparsity` keys; those left as None are chosen in the same way."""

    rule: Literal["budget", "mass"] = "budget"
    density: float = 0.125
    mass: float = 0.9
    selector: Literal["low_rank", "full_rank", "window"] = "low_rank"
    group_size: int | None = None
    tail: bool = True
    predictor_loss: Literal["cross_entropy", "cosine"] = "cross_entropy"
    min_dense_steps: int | None = None
    max_dense_steps: int | None = None
    ramp_steps: int | None = None
    dense_above: float | None = None
    min_kept_mass: float = 0.0


@dataclass(frozen=True)
class HeadReport:
    sparsity: float
    """One minus the share of keys that hold 90% of a query's attention."""
    density: float
    """Keys attended over keys present; 1 if the head runs dense."""
    kept_mass: float
    """The share of attention on the selected keys."""


@dataclass(frozen=True)
class StepReport:
    """How the next step will run."""

    stage: Literal["dense", "sparse"]
    heads: list[list[HeadReport]]
    """By block, then by head."""
    predictor_loss: float | None
    """Set after steps that measured it."""

    @property
    def density(self) -> float:
        densities = [head.density for block in self.heads for head in block]
        return sum(densities) / len(densities)


@functools.lru_cache(maxsize=64)
def token_order(grid: Grid, device: torch.device) -> tuple[Tensor, Tensor]:
    """The indices that take row-major tokens into DSV's order, and those that take them back."""
    # The cache outlives the caller's modes.
    with torch.inference_mode(False):
        order: Tensor = _Controller.token_order(list(grid)).to(device)
        return order, order.argsort()


class _Reorder(torch.autograd.Function):
    """A permutation's gradient is the inverse permutation, which needs no atomic additions."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, dim: int, order: Tensor, inverse: Tensor) -> Tensor:  # noqa: ANN401 (PyTorch has no public type for it)
        context.undo = (dim, inverse, order)
        return tensor.index_select(dim, order)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:  # noqa: ANN401 (as above)
        return _Reorder.apply(gradient, *context.undo), None, None, None


def to_token_order(tensor: Tensor, dim: int, grid: Grid) -> Tensor:
    """Reorders the row-major tokens along `dim` so that neighbours in the video lie together."""
    order, inverse = token_order(grid, tensor.device)
    result: Tensor = _Reorder.apply(tensor, dim, order, inverse)
    return result


def from_token_order(tensor: Tensor, dim: int, grid: Grid) -> Tensor:
    """Undoes `to_token_order`."""
    order, inverse = token_order(grid, tensor.device)
    result: Tensor = _Reorder.apply(tensor, dim, inverse, order)
    return result


class SparseAttention(nn.Module):
    """The self-attention of all of a model's blocks, which share one density budget.

    Call it in place of `scaled_dot_product_attention`, and call `step` after each optimiser step.
    It has no parameters: its predictors train themselves, from calls in training mode. Its state
    dictionary resumes it exactly.

    `max_tokens` is the size of the largest clip, and `steps` the length of the run, from which
    those of the dense stage and the ramp are chosen.
    """

    def __init__(
        self,
        *,
        heads: int,
        head_dim: int,
        max_tokens: int,
        steps: int,
        blocks: int = 1,
        sparsity: Sparsity | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.heads = heads
        self.head_dim = head_dim
        self.sparsity = sparsity or Sparsity()
        self.force_dense = False
        """While set, every head runs dense, as it will in the exported model."""
        self._sizes = {
            "blocks": blocks,
            "heads": heads,
            "head_dim": head_dim,
            "max_tokens": max_tokens,
            "steps": steps,
            "seed": seed,
        }
        self._steps_done = 0
        # The controller is made for the device and type of the first tensors that arrive. Until
        # then a loaded state waits in `_stored`.
        self._controller: Any = None
        self._bound_to: tuple[torch.device, torch.dtype] | None = None
        self._stored: dict[str, Tensor] = {}
        self._check({})

    @torch.compiler.disable  # type: ignore[untyped-decorator]  # PyTorch leaves it unannotated.
    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        grid: Grid,
        block: int = 0,
        *,
        in_token_order: bool = False,
    ) -> Tensor:
        """Takes and returns [batch, heads, tokens, head_dim]; queries and keys come after RoPE.

        Tokens run through `grid` with the width fastest. A model that calls `to_token_order` once,
        at its input, says so with `in_token_order` and saves four copies a block.
        """
        grid = tuple(grid)  # type: ignore[assignment]  # A list or a torch.Size will do.
        inputs = self._checked(query, key, value, grid)
        controller = self._bind(inputs[0])
        counts: list[int] = controller.key_counts(block, query.shape[2])
        if self.force_dense:
            counts = [_DENSE_HEAD] * self.heads
        # Activation checkpointing calls this again from inside the backward pass.
        recomputing = torch._C._current_graph_task_id() != -1
        observing = self.training and controller.observing()
        if not observing and not any(counts):
            return scaled_dot_product_attention(inputs[0], inputs[1], inputs[2])

        if not in_token_order:
            inputs = [to_token_order(tensor, 2, grid) for tensor in inputs]
        if observing and not recomputing:
            controller.observe(block, inputs[0], inputs[1], grid)
        output = self._attend(inputs, counts, grid, block)
        return output if in_token_order else from_token_order(output, 2, grid)

    def step(self, group: "distributed.ProcessGroup | None" = None) -> StepReport:
        """Ends a training step, after its backward pass: predictors learn, and budgets move.

        Under `torch.distributed`, every rank of `group` (by default, all) must call it; they pool
        what they have seen.
        """
        controller = self._controller
        if controller is None:
            raise RuntimeError("SparseAttention.step came before any forward pass")
        if distributed.is_available() and distributed.is_initialized():
            for sums in controller.step_sums():
                distributed.all_reduce(sums, group=group)
        loss, notes, problems = controller.end_step()
        self._steps_done += 1
        controller.begin_step(self._steps_done + 1)
        for note in notes:
            _logger.info(note)
        for problem in problems:
            warnings.warn(problem, stacklevel=2)
        heads = [HeadReport(*head) for head in controller.heads()]
        return StepReport(
            stage="sparse" if controller.sparse() else "dense",
            heads=[heads[first : first + self.heads] for first in range(0, len(heads), self.heads)],
            predictor_loss=loss,
        )

    def _attend(self, inputs: list[Tensor], counts: list[int], grid: Grid, block: int) -> Tensor:
        runs = [list(run) for _, run in itertools.groupby(counts, lambda n: n == _DENSE_HEAD)]
        sizes = [len(run) for run in runs]
        parts = [tensor.split(sizes, 1) if len(runs) > 1 else [tensor] for tensor in inputs]
        outputs = []
        first_head = 0
        for run, query, key, value in zip(runs, *parts, strict=True):
            if run[0] == _DENSE_HEAD:
                output = scaled_dot_product_attention(query, key, value)
            else:
                selection = self._controller.select(block, first_head, query, key, grid)
                group_size = self._controller.group_size()
                with torch.autocast(query.device.type, enabled=False):
                    output, _ = torch.ops.dsv.sparse_attention(
                        query, key, value, selection, run, group_size, self.sparsity.tail
                    )
            outputs.append(output)
            first_head += len(run)
        return torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]

    def _checked(self, query: Tensor, key: Tensor, value: Tensor, grid: Grid) -> list[Tensor]:
        inputs = [query, key, value]
        if len(grid) != 3 or min(grid) < 1:
            raise ValueError(f"grid is {grid}; it must be positive frames, height and width")
        shape = (*query.shape[:1], self.heads, grid[0] * grid[1] * grid[2], self.head_dim)
        if any(tensor.shape != shape for tensor in inputs):
            raise ValueError(
                f"query, key and value are {[tuple(tensor.shape) for tensor in inputs]}; for the "
                f"grid {grid} each must be [batch, heads, tokens, head_dim] = {shape}"
            )
        if torch.is_autocast_enabled(query.device.type) and query.dtype != torch.float64:
            inputs = [tensor.to(torch.get_autocast_dtype(query.device.type)) for tensor in inputs]
        if len({(tensor.device, tensor.dtype) for tensor in inputs}) > 1:
            kinds = [f"{tensor.dtype} on {tensor.device}" for tensor in inputs]
            raise ValueError(f"query, key and value are {kinds}; they must be alike")
        return inputs

    def _make_controller(self, like: Tensor, dense_above: float | None) -> Any:  # noqa: ANN401 (a TorchScript class has no Python type)
        settings = self._sizes | dataclasses.asdict(self.sparsity)
        if self.sparsity.dense_above is None:
            settings["dense_above"] = dense_above
        names = {name: settings.pop(name) for name in ("rule", "selector", "predictor_loss")}
        numbers = {name: float(value) for name, value in settings.items() if value is not None}
        return _Controller(numbers, names, like)

    def _check(self, state: dict[str, Tensor]) -> None:
        """Refuses bad settings, or another model's state, at once rather than in the first step."""
        trial = self._make_controller(torch.empty(0, device="cpu"), dense_above=1)
        if state:
            trial.load_state(state)

    def _bind(self, like: Tensor) -> Any:  # noqa: ANN401 (as above)
        if self._bound_to != (like.device, like.dtype):
            state = self._state()
            # A resumed run keeps its threshold; a move to another device or type measures anew.
            resumed = bool(state) and self._controller is None
            controller = self._make_controller(
                like, float(state["dense_above"]) if resumed else None
            )
            if state:
                controller.load_state(state)
            controller.begin_step(self._steps_done + 1)
            self._controller, self._stored = controller, {}
            self._bound_to = (like.device, like.dtype)
        return self._controller

    def _state(self) -> dict[str, Tensor]:
        if self._controller is None:
            return self._stored
        return {
            **self._controller.state(),
            "dense_above": torch.tensor(self._controller.dense_above(), dtype=torch.float64),
            "steps_done": torch.tensor(self._steps_done),
        }

    def _save_to_state_dict(
        self, destination: dict[str, Tensor], prefix: str, keep_vars: bool
    ) -> None:
        destination.update({prefix + name: tensor for name, tensor in self._state().items()})

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *_: object) -> None:
        """With none of its keys present it starts afresh, so a dense model's checkpoint loads."""
        state = {
            name.removeprefix(prefix): tensor.detach().cpu().clone()
            for name, tensor in state_dict.items()
            if name.startswith(prefix)
        }
        if state and not {"dense_above", "steps_done"} <= state.keys():
            raise ValueError(f"the keys {sorted(state)} are not a SparseAttention's state")
        self._check(state)
        self._steps_done = int(state["steps_done"]) if state else 0
        self._controller, self._bound_to, self._stored = None, None, state

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_controller": None, "_bound_to": None, "_stored": self._state()}
