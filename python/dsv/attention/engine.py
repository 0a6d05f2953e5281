"""Decides which passes the key predictors learn from, and implements `SparseAttention.step`."""

import copy
import functools
import logging
import math
import time
import warnings
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed

from dsv.attention.checkpointing import ReplayedSetting, is_recomputing
from dsv.attention.gradient_check import Check, CheckPasses, compare_gradients
from dsv.attention.instances import Group, Instances, Kind, State
from dsv.attention.key_cache import find_chunk
from dsv.attention.pairing import Pairing, Record, pairing_kind
from dsv.attention.replay import Recording, Replay
from dsv.attention.report import HeadReport, StepReport
from dsv.attention.sequence import TokenSequence
from dsv.attention.shards import Shard, make_shard
from dsv.attention.step_watch import StepWatch

_logger = logging.getLogger("dsv.attention")
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# After this number of passes without gradients, the loop is assumed to be generating samples.
_SAMPLING_PASSES = 8


class Call(NamedTuple):
    """One attention call's arguments. q, k and v are [batch, local tokens, heads, head_dim]."""

    block: int
    query: Tensor
    key: Tensor
    value: Tensor
    sizes: list[int]
    """The result of `TokenSequence.encode`."""
    global_mask: Tensor | None
    noise_level: Tensor | None
    fingerprints: Tensor | None
    """A hash of each clip's noisy input, which identifies passes over the same clip."""
    cache: Tensor | None
    """Identifies the current chunk of a key cache, if there is one. `find_chunk` looks it up."""


@dataclass
class _Passes:
    """What has run since the last call to `step`."""

    count: int = 0
    tokens: int = 0
    first_block: int | None = None
    had_gradients: bool = False
    learnt_blocks: set[int] = field(default_factory=set)
    learnt_with_gradients: bool = False
    recording: Recording = field(default_factory=Recording)


class Engine:
    _follows_coordinator = False

    def __init__(
        self, sizes: dict[str, int], settings: dict[str, str], context_group: Group
    ) -> None:
        self.sizes = sizes
        self.settings = settings
        self.context_group = context_group
        self.force_dense = ReplayedSetting(False)
        self.frozen = False
        self.calibrating = False
        self._trains_in_training_mode = False
        self.load_state({})

    def load_state(self, state: State) -> None:
        sizes = self.sizes | ({"follows_coordinator": 1} if self._follows_coordinator else {})
        self.instances = Instances(sizes, self.settings, self.context_group, state)
        self._seconds_saved = float(state.get("saved_seconds", 0))
        self._passes = _Passes()
        self._last_step_was_idle = False
        self._has_checked_blocks = False
        self._watch = StepWatch(passes_matter=True)
        self._check_passes = CheckPasses()
        self._replays = True
        kind = pairing_kind(self.sizes, self.settings, self.context_group)
        self._pairing = Pairing(kind, self._require_exact_forward)

    def follow_coordinator(self) -> None:
        """Lets dsv.job, in place of this module, decide how attention is split over the ranks."""
        self._follows_coordinator = True
        self.load_state(self.instances.state())

    def shard(self, sequence: TokenSequence, in_token_order: bool, device: torch.device) -> Shard:
        group = self.context_group
        rank, ranks = (0, 1) if group is None else (group.rank(), group.size())
        tokens = sequence.video_tokens + sequence.global_tokens
        counts = torch.classes.dsv.SelfAttention.shard_sizes(
            self.sizes, self.settings, device, tokens, ranks
        )
        return make_shard(sequence, tuple(counts), rank, in_token_order, device)

    def sparse(self) -> bool:
        return bool(self.instances.current().sparse())

    def forward(self, call: Call, training: bool, has_gradients: bool) -> tuple[Tensor, Record]:
        """Returns the output, and a record whose `kept.backward` computes the gradients."""
        kind = (call.query.device, call.query.dtype)
        check_pass = self._check_passes.running
        if checking := check_pass is not None:
            self._check_passes.observe(call.query)
        # With a key cache, each context rank computes the whole chunk, and nothing is learnt.
        may_learn = not checking and (call.cache is None or self.context_group is None)
        learn = may_learn and self._learns_from(call.block, kind, training, has_gradients)
        if not checking and not is_recomputing():
            self._count_pass(call, learn, has_gradients)
        dense = check_pass == "exact" if checking else self.force_dense.of_this_pass()
        instance = self.instances.of_kind(kind)
        attend, clips = instance.forward, call.fingerprints
        place: Hashable = call.block
        if call.cache is not None:
            chunk = find_chunk(call.cache)
            attend = functools.partial(chunk.forward, self, instance)
            # Chunks at different times of a video must not share their selected keys.
            place = call.block, chunk.place
            clips = None if clips is None else clips + chunk.frames.stop

        def run(earlier: Record | None, same_as: list[int]) -> tuple[Tensor, Record]:
            paired = earlier and earlier.share_with(instance)
            trial = check_pass == "trial"
            output, kept = attend(*call[:-2], learn, dense, trial, paired, same_as)
            return output, Record(kept, instance)

        if dense:
            return run(None, [])
        # A gradient check repeats a clip on purpose, so keys are shared only inside `paired()`.
        clips, sparse = (None, True) if checking else (clips, instance.sparse())
        return self._pairing.attend(place, clips, sparse, has_gradients, self.frozen, run)

    def _require_exact_forward(self) -> None:
        instance = self.instances.current()
        named = self.settings.keys() & {"exact_forward", "rule", "density", "tolerance"}
        if named or self.frozen or instance.exact_forward():
            return
        instance.require_exact_forward()
        _logger.warning(
            "This loop appears to compare two passes over one noisy clip, as GRPO and DPO do, but "
            "the passes cannot share one selection of keys. To make their outputs agree, forward "
            "passes are now exact and only backward passes are sparse. "
            "Sparsity(exact_forward=False) prevents this."
        )

    def tokens_of_step(self) -> int:
        """Returns the number of tokens in this rank's forward passes since the last `step`."""
        return self._passes.tokens

    def check_is_due(self) -> bool:
        return not self.frozen and bool(self.instances.current().check_is_due())

    def wants_recording(self) -> bool:
        """Returns whether the model should record its next pass, for `step`'s gradient check."""
        if self._check_passes.running or self.force_dense.value or is_recomputing():
            return False
        return not self._passes.recording.is_complete and self.check_is_due()

    def record(self, replay: Replay) -> None:
        self._passes.recording.passes.append(replay)

    def observe(
        self, block: int, query: Tensor, key: Tensor, value: Tensor, sizes: list[int]
    ) -> None:
        kind = (query.device, query.dtype)
        if self._learns_from(block, kind, training=True, has_gradients=False):
            self.instances.of_kind(kind).observe(block, query, key, value, sizes)

    def step(self, group: Group, check: Check | None) -> StepReport:
        if group is None and distributed.is_available() and distributed.is_initialized():
            group = distributed.group.WORLD
        learnt_in = self.instances.learner_kind if self._passes.learnt_blocks else None
        facts = _StepFacts(
            None if self.frozen else learnt_in,
            self._watch.optimizer_stepped,
            self.instances.has_own_timings,
        )
        context_ranks = 1 if self.context_group is None else self.context_group.size()
        several_groups = group is not None and group.size() > context_ranks
        if several_groups:
            facts = _of_any_rank(facts, group, self.instances.learner_kind)

        figures, rebalanced = {"seconds_saved": self._seconds_saved}, False
        if facts.learnt_in is None:
            problems = self._skip_step(facts.optimizer_stepped)
        else:
            if self.instances.learner_kind is None:
                self.instances.learn_in(facts.learnt_in)
            checked = self._check(check, group) if self.check_is_due() else {}
            figures, rebalanced, notes, problems = self.instances.end_step(group)
            figures |= checked
            if several_groups and facts.has_own_timings:
                self.instances.share_timings(group)
            problems += self._unseen_blocks()
            for note in notes:
                _logger.info(note)
        self._seconds_saved = figures["seconds_saved"]
        self._last_step_was_idle = facts.learnt_in is None
        self._passes = _Passes()
        self._watch = StepWatch(passes_matter=False)
        self.force_dense.forget_changes()
        self._pairing.end_step()

        for problem in problems:
            warnings.warn(problem, stacklevel=3)
        heads = [HeadReport(*head) for head in self.instances.current().heads()]
        width = self.sizes["heads"]
        return StepReport(
            stage="sparse" if self.sparse() else "dense",
            heads=[heads[first : first + width] for first in range(0, len(heads), width)],
            rebalanced=rebalanced,
            **figures,
        )

    def _check(self, given: Check | None, group: Group) -> dict[str, float]:
        """Compares the sparse and dense gradients, if every rank can, and returns the results."""
        assert self.instances.learner_kind is not None
        device = self.instances.learner_kind[0]
        check, is_steep = (given, False) if given else self._passes.recording.check()
        ready = check is not None and check.is_harmless() and (bool(given) or self._replays)
        # A steep loss subtracts another pass's result. If DSV saw no such pass, then it ran in a
        # model without DSV, or earlier, and the loss would amplify a sparse forward pass's error.
        may_be_sparse = not is_steep or self._pairing.has_paired
        if group is not None:
            on_all_ranks = torch.tensor([ready, may_be_sparse], dtype=torch.int64, device=device)
            distributed.all_reduce(on_all_ranks, distributed.ReduceOp.MIN, group)
            ready, may_be_sparse = on_all_ranks.tolist()
        if not may_be_sparse:
            self._require_exact_forward()
        if check is None or not ready:
            return {}
        began = time.perf_counter()
        try:
            figures = compare_gradients(check, self._check_passes, device, group)
        except (RuntimeError, TypeError, ValueError) as error:
            if given:
                raise
            # Repeating a recorded pass can run out of memory, or fail without the model's wrappers.
            self._replays = False
            warnings.warn(
                "sparse attention could not repeat a pass to check its gradient, and will use a "
                "cautious tolerance, which may be slower. Give step a closure that computes the "
                f"loss, so that it can check. The error was: {error}",
                stacklevel=4,
            )
            return {}
        finally:
            self._check_passes = CheckPasses()
        if not math.isfinite(figures["gradient_cosine"]):
            return {}
        figures["check_seconds"] = time.perf_counter() - began
        target = self.instances.add_check(figures["gradient_cosine"], group)
        return figures if target is None else figures | {"target_cosine": target}

    def _skip_step(self, optimizer_stepped: bool) -> list[str]:
        """Handles a step that had nothing to learn from, and returns its warnings.

        Stage changes and gradient checks are postponed. If an optimiser has stepped, the step still
        counts towards the start of the run's final dense steps.
        """
        if optimizer_stepped:
            self.instances.count_step()
        # The loop may have been left in eval mode after validation.
        self._trains_in_training_mode = False
        passes = self._passes
        if not passes.count or passes.had_gradients or self.frozen or self.sparse():
            return []
        return [
            "attention stays dense: its predictors had nothing to learn from in this step, "
            "which made no forward pass in training mode"
        ]

    def _learns_from(self, block: int, kind: Kind, training: bool, has_gradients: bool) -> bool:
        """Returns whether the predictors learn from this call, and records the decision."""
        passes = self._passes
        passes.had_gradients |= has_gradients
        self._trains_in_training_mode |= training and has_gradients
        # from_pretrained leaves a model in eval mode, and many loops train it like that.
        trains = training or (has_gradients and not self._trains_in_training_mode)
        if self.frozen or not (trains or self.calibrating):
            return False
        if is_recomputing() and block in passes.learnt_blocks:
            return False
        if kind != self.instances.learner_kind:
            # Only one device and dtype is learnt from. Passes with gradients choose it. Other
            # passes may choose it only if none is set, or if the last step learnt nothing.
            is_free = self.instances.learner_kind is None or (
                self._last_step_was_idle and not passes.learnt_blocks
            )
            if not is_free and (passes.learnt_with_gradients or not has_gradients):
                return False
            self.instances.learn_in(kind)
            passes.learnt_blocks.clear()
        passes.learnt_blocks.add(block)
        passes.learnt_with_gradients |= has_gradients
        return True

    def _count_pass(self, call: Call, learn: bool, has_gradients: bool) -> None:
        passes = self._passes
        if passes.first_block is None:
            passes.first_block = call.block
        if call.block != passes.first_block:
            return
        passes.tokens += call.query.shape[:2].numel()
        passes.count += 1
        if learn and has_gradients:
            self._watch.count_training_pass()
        if passes.count == _SAMPLING_PASSES and not passes.had_gradients:
            self._warn_of_dense_sampling()

    def _warn_of_dense_sampling(self) -> None:
        if self.calibrating or self.force_dense.value or self.sparse():
            return
        if not self.instances.has_learnt:
            reason = "its predictors have learnt nothing yet"
        elif self.instances.steps_done >= self.sizes["steps"]:
            reason = "the run ended dense"
        else:
            return
        warnings.warn(
            f"attention runs dense, because {reason}. That is right for validation; to generate "
            "with sparse attention, call attention.calibrate or dsv.load_sparse_attention first",
            stacklevel=1,
        )

    def _unseen_blocks(self) -> list[str]:
        seen, blocks = sorted(self._passes.learnt_blocks), self.sizes["blocks"]
        if self._has_checked_blocks or not seen:
            return []
        self._has_checked_blocks = True
        if len(seen) == blocks:
            return []
        return [
            f"attention was declared with {blocks} blocks, but this step called only {seen}. Pass "
            "each block's own number as block=, since each needs its own predictors and budgets"
        ]

    def __getstate__(self) -> tuple[dict[str, object], bool, State]:
        kept = ["sizes", "settings", "context_group", "frozen", "_trains_in_training_mode"]
        attributes = {name: getattr(self, name) for name in kept}
        return attributes, self.force_dense.value, self.instances.state()

    def __setstate__(self, pickled: tuple[dict[str, object], bool, State]) -> None:
        attributes, force_dense, state = pickled
        vars(self).update(attributes, force_dense=ReplayedSetting(force_dense), calibrating=False)
        self.load_state(state)

    def __deepcopy__(self, memo: dict[int, object]) -> "Engine":
        # A copy shares the process group, which cannot be copied.
        return copy.copy(self)


class _StepFacts(NamedTuple):
    learnt_in: Kind | None
    """The device and dtype of the passes that were learnt from, if there were any."""
    optimizer_stepped: bool
    has_own_timings: bool


def _of_any_rank(facts: _StepFacts, group: Any, learner: Kind | None) -> _StepFacts:  # noqa: ANN401 (a private attribute of the group is read)
    """Merges the ranks' facts, so all end the step alike even if some did not run the model."""
    kind = facts.learnt_in
    mine = [-1, False] if kind is None else [_DTYPES.index(kind[1]), kind[0].type == "cuda"]
    cpu = torch.device("cpu")
    device = cpu if cpu in group._device_types else _own_gpu(learner)
    numbers = torch.tensor([*mine, *facts[1:]], dtype=torch.int64, device=device)
    distributed.all_reduce(numbers, distributed.ReduceOp.MAX, group)
    dtype, on_gpu, optimizer_stepped, has_own_timings = numbers.tolist()
    kind = None if dtype < 0 else (_own_gpu(learner) if on_gpu else cpu, _DTYPES[dtype])
    return _StepFacts(kind, bool(optimizer_stepped), bool(has_own_timings))


def _own_gpu(learner: Kind | None) -> torch.device:
    if learner is not None and learner[0].type == "cuda":
        return learner[0]
    return torch.device("cuda", torch.cuda.current_device())
