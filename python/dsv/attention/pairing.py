"""Lets passes over the same noisy clip share one selection of keys.

DPO, guidance and distillation subtract the outputs of two forward passes. The true difference is
small, and it would be lost in noise if each pass selected slightly different keys.
"""

import contextlib
import threading
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from dsv.attention.instances import Group, Instance

# Two passes are kept, since DPO runs two clips through one model and then through the other.
_PASSES_KEPT = 2
_CLIPS_REMEMBERED = 4096
# These settings control a run's schedule, and do not affect how keys are selected. They change when
# an export is loaded or a model is calibrated, so pairing ignores them. Otherwise a teacher could
# not pair with its student.
_SCHEDULE_SETTINGS = {
    "min_dense_steps",
    "max_dense_steps",
    "ramp_steps",
    "inference",
    "dense_finish_steps",
    "check_every_steps",
}


def pairing_kind(sizes: dict[str, int], settings: dict[str, str], context_group: Group) -> object:
    """Returns a value that is equal for modules that can reuse each other's selected keys."""
    selecting = {item for item in settings.items() if item[0] not in _SCHEDULE_SETTINGS}
    return sizes["blocks"], sizes["heads"], sizes["head_dim"], context_group, frozenset(selecting)


def fingerprints(clips: Tensor, noise_level: Tensor) -> Tensor:
    """Returns a hash of each clip and its noise level, on the CPU, to recognise repeated clips."""
    values = clips.detach().flatten(1)
    # The values are rounded, since a loop may cast a clip to bf16 for only one of its passes.
    sample = values[:, :: (values.shape[1] // 256) | 1].bfloat16().float().cpu()
    levels = noise_level.float().reshape(-1, 1).expand(len(sample), 1)
    bits = torch.cat([sample, levels], 1).view(torch.int32).long()
    return (bits * torch.arange(1, 2 * bits.shape[1], 2, device="cpu")).sum(1)


class Record:
    """Wraps the selection that one call of attention saved, so that it can be weakly referenced."""

    def __init__(self, kept: Any, instance: Instance) -> None:  # noqa: ANN401 (a TorchScript class has no Python type)
        self.kept = kept
        self._instance = instance

    def share_with(self, instance: Instance) -> object:
        """Returns what a paired call through `instance` needs to reuse this call's selection.

        Both passes must use the same attention. So if one model of a pair has begun to run its
        forward passes dense, as in its last steps, the other model must do so too.
        """
        inexact = [each for each in (self._instance, instance) if not each.exact_forward()]
        if len(inexact) == 1:
            inexact[0].require_exact_forward()
        return self.kept


@dataclass(eq=False)
class _Pass:
    owner: "weakref.ref[Pairing]"
    clips: tuple[int, ...]
    sparse: bool
    has_gradients: bool
    frozen: bool
    records: dict[Hashable, Callable[[], Record | None]] = field(default_factory=dict)


class _Recent(threading.local):
    def __init__(self) -> None:
        self.passes: deque[_Pass] = deque(maxlen=_PASSES_KEPT)
        # Inside `paired()`, this holds the first pass of each kind of module.
        self.declared: dict[object, _Pass] | None = None


_recent = _Recent()
_pairings: "weakref.WeakSet[Pairing]" = weakref.WeakSet()


@contextlib.contextmanager
def paired() -> Iterator[None]:
    """Makes the passes inside this context, which must be over the same clips, use the same keys.

    The first sparse pass selects the keys. The passes may use different models of the same size.
    """
    outer, _recent.declared = _recent.declared, {}
    try:
        yield
    finally:
        _recent.declared = outer


class Pairing:
    """Finds an earlier pass, of any module, whose selection this module's pass can reuse.

    Modules can share selections if their `kind` is equal. `cannot_share` is called when the same
    clip goes through a pass with gradients and a pass without, and the two cannot share a
    selection. That happens with GRPO's rollout and its later update.
    """

    def __init__(self, kind: object, cannot_share: Callable[[], None]) -> None:
        self._kind = kind
        self._cannot_share = weakref.WeakMethod(cannot_share)
        self._seen_without_gradients: dict[int, None] = {}
        self._has_stepped = False
        # Whether this step had a pair of passes, one with gradients and one without, that share a
        # selection or will do so after the dense warm-up.
        self.has_paired = False
        _pairings.add(self)

    def end_step(self) -> None:
        """Forgets this module's passes, since its predictors and densities are about to change."""
        self._has_stepped, self.has_paired = True, False
        for ended in [each for each in _recent.passes if each.owner() in (self, None)]:
            _recent.passes.remove(ended)

    def attend(
        self,
        block: Hashable,
        clips: Tensor | None,
        sparse: bool,
        has_gradients: bool,
        frozen: bool,
        run: Callable[[Record | None, list[int]], tuple[Tensor, Record]],
    ) -> tuple[Tensor, Record]:
        """Calls `run`, and lets it reuse the selection of an earlier call with an equal `block`.

        `run` takes that call's record, and for each clip the index of the first equal clip.
        """
        keys = () if clips is None else tuple(clips.tolist())
        same_as = [keys.index(key) for key in keys] if len(set(keys)) < len(keys) else []
        current = _Pass(weakref.ref(self), keys, sparse, has_gradients, frozen)
        if (declared := _recent.declared) is not None:
            shared = declared.setdefault(self._kind, current)
        elif keys:
            shared = self._find(current)
        else:
            return run(None, [])

        self._note_pair(shared, current)
        earlier = shared.records.get(block, lambda: None)()
        output, record = run(earlier, same_as)
        if sparse and earlier is None:
            # Outside `paired()`, a pass with gradients keeps its selections only for as long as
            # autograd needs them.
            is_weak = has_gradients and declared is None
            shared.records[block] = weakref.ref(record) if is_weak else lambda: record
        return output, record

    def _find(self, current: _Pass) -> _Pass:
        """Returns the pass that `current` belongs to or pairs with, or else `current` itself."""
        if not current.has_gradients:
            self._remember(current.clips)
        for each in _recent.passes:
            owner = each.owner()
            if each.clips != current.clips or owner is None or owner._kind != self._kind:
                continue
            # Two frozen models are not trained against each other, so each selects its own keys.
            if owner is not self and current.frozen and each.frozen:
                continue
            if each.sparse == current.sparse:
                return each
            if each.has_gradients and not current.has_gradients:
                owner._report()
        if current.has_gradients and any(
            clip in other._seen_without_gradients
            for other in _pairings
            if other._kind == self._kind
            for clip in current.clips
        ):
            self._report()
        _recent.passes.append(current)
        return current

    def _note_pair(self, first: _Pass, current: _Pass) -> None:
        """If only one of the two passes has gradients, sets `has_paired` for that pass's module."""
        is_pair = first.sparse == current.sparse and first.has_gradients != current.has_gradients
        if is_pair and (owner := first.owner()):
            learner, other = (self, owner) if current.has_gradients else (owner, self)
            # A module that never steps will stay dense, and so will never share a selection.
            learner.has_paired |= current.sparse or other._has_stepped

    def _remember(self, clips: tuple[int, ...]) -> None:
        seen = self._seen_without_gradients
        seen.update(dict.fromkeys(clips))
        while len(seen) > _CLIPS_REMEMBERED:
            del seen[next(iter(seen))]

    def _report(self) -> None:
        if (cannot_share := self._cannot_share()) is not None:
            cannot_share()
