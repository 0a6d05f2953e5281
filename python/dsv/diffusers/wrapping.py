"""Wraps a module's `forward` in a way that survives other libraries' wrapping and unwrapping."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

Forward = Callable[..., Any]


def innermost_forward(module: nn.Module) -> tuple[object, str]:
    """Returns the object and the attribute name that hold the module's own `forward`.

    The offloading and caching hooks of accelerate and diffusers keep the `forward` that they
    wrapped, and put it back when they are removed. A pipeline with CPU offload does that after
    every call. So DSV must go inside such hooks, and not around them.
    """
    hooks = getattr(vars(module).get("_diffusers_hook"), "_fn_refs", [])[:1]
    places = [(hook, name) for hook in hooks for name in ("original_forward", "forward")]
    for holder, name in [*places, (module, "_old_forward")]:
        if inspect.ismethod(vars(holder).get(name)):
            return holder, name
    return module, "forward"


def wrap_model_forward(model: nn.Module, around: Callable[..., object]) -> None:
    """Makes `model.forward(...)` call `around(its old forward, ...)`.

    A forward hook would not do, because PEFT calls `forward` directly.
    """
    holder, name = innermost_forward(model)
    wrapper = _ModelForward(model, getattr(holder, name), around)
    # Accelerator.prepare saves the `forward` without autocast for unwrap_model, so wrap that too.
    if inspect.ismethod(bare := vars(model).get("_original_forward")):
        wrapper.__wrapped__ = vars(model)["_original_forward"] = _ModelForward(model, bare, around)
    vars(holder)[name] = vars(model)["dsv_forward"] = wrapper


class _ModelForward:
    """Acts as a bound method. Pickling a real one would restore the class's own `forward`."""

    __wrapped__: "_ModelForward"

    def __init__(self, model: nn.Module, forward: Forward, around: Callable[..., object]) -> None:
        self._model_class = type(model)
        self._forward = forward
        self._around = around
        # Pipelines inspect the signature to decide which arguments to pass.
        self.__signature__ = inspect.signature(forward)

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self._around(self._forward, *args, **kwargs)

    @property
    def __func__(self) -> Forward:
        """Accelerator.prepare wraps this function, and binds the result to the model.

        Otherwise accelerate would put this object in a closure. A deep copy of the model would
        share that closure, and so would run the original's weights.
        """
        return _unbound_forward(self._model_class.forward)

    def __eq__(self, other: object) -> bool:
        """unwrap_model restores this object only if it equals the function that was wrapped."""
        return other is self or other is self.__func__

    __hash__ = object.__hash__


@functools.cache
def _unbound_forward(of_class: Forward) -> Forward:
    def forward(model: nn.Module, *args: object, **kwargs: object) -> object:
        return vars(model)["dsv_forward"](*args, **kwargs)

    vars(forward)["__signature__"] = inspect.signature(of_class)
    return forward
