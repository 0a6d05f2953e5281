"""Shows a module's state to the tools that reach tensors by attribute, and not by state_dict.

torch.distributed.checkpoint resolves each name in a state dictionary as a chain of attributes.
diffusers' from_pretrained and accelerate's hooks do the same, and then write to `_buffers`. Real
buffers would work with these tools, but `model.to` would cast them and DDP would broadcast them.
"""

import warnings
from typing import Any

import torch
from torch import Tensor

from dsv.attention.engine import Engine


class StateEntries(dict[str, Tensor]):
    """Stands in for a module's `_buffers`. It lists no entry, but each can be read and written."""

    def __init__(self, engine: Engine, prefix: str = "") -> None:
        self._engine = engine
        self._prefix = prefix

    def __contains__(self, name: object) -> bool:
        return f"{self._prefix}{name}" in self._engine.instances.state_names

    def __getitem__(self, name: str) -> Tensor:
        return self._engine.instances.state()[self._prefix + name]

    def __setitem__(self, name: str, tensor: Tensor) -> None:
        if tensor.is_meta:  # Ignore offloading: it would lose the state, which uses no GPU memory.
            return
        if tensor.dtype == torch.float16:
            warnings.warn(
                "sparse attention starts afresh, because its state does not fit in float16; load "
                "the model in bfloat16 or float32 to keep it",
                stacklevel=1,
            )
            return
        state, name = self._engine.instances.state(), self._prefix + name
        tensor = tensor.detach().to("cpu", state[name].dtype, copy=True)
        if not tensor.equal(state[name]):
            self._engine.load_state(state | {name: tensor})


class StateFolder:
    """Stands in for the submodule that a name such as `predictor.weight` implies."""

    def __init__(self, engine: Engine, name: str) -> None:
        self._parameters: dict[str, Any] = {}
        self._buffers = StateEntries(engine, f"{name}.")

    def __getattr__(self, name: str) -> Tensor:
        if name not in vars(self).get("_buffers", ()):
            raise AttributeError(name)
        return self._buffers[name]
