"""A trial in your own PyTorch program."""

import dataclasses
import functools
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

from dsv.attention import SparseAttention
from dsv.attention.gradient_check import Check, loss_and_prediction, temporary_gradients
from dsv.trials.figures import (
    MEASURED_STEPS,
    OTHER_TARGETS,
    WARM_UP_STEPS,
    Step,
    TrialReport,
    summarise,
)


def trial(
    attention: SparseAttention,
    model: nn.Module,
    loss_of: Callable[[int], Tensor | tuple[Tensor, Tensor]],
) -> TrialReport:
    """Measures what sparse attention gains and costs on a model, and trains nothing.

    `attention` is the model's SparseAttention. `loss_of(i)` must run the model on the i-th batch,
    and return the loss, or the loss and the prediction. Steps are timed without an optimiser.
    The weights, their gradients and `attention` are left unchanged. Every rank must call this.
    """
    parameters = [weight for weight in model.parameters() if weight.requires_grad]
    if not Check(functools.partial(loss_of, 0), parameters).is_harmless():
        raise ValueError(
            "a trial needs trainable parameters whose backward pass only writes `grad`. Run it "
            "before you set up DeepSpeed, Megatron, FSDP1 or an optimiser that steps in backward"
        )

    def step(batch: int) -> Step:
        start = _now()
        loss, _ = loss_and_prediction(loss_of(batch))
        seconds = _now() - start
        with temporary_gradients(loss, parameters):
            start = _now()
            loss.backward()
            seconds += _now() - start
        tokens = engine.tokens_of_step()
        report = attention.step(closure=functools.partial(loss_of, batch), parameters=parameters)
        return Step(
            seconds,
            report.last_density or 1,
            report.gradient_cosine,
            report.prediction_distance,
            report.target_cosine,
            tokens,
        )

    engine = attention._engine
    before = attention.sparsity, engine.instances.state(), engine.frozen
    default = dataclasses.replace(
        attention.sparsity,
        min_dense_steps=WARM_UP_STEPS,
        max_dense_steps=WARM_UP_STEPS,
        ramp_steps=0,
        dense_finish_steps=0,
        check_every_steps=1,
    )
    settings = {"default": default} | {
        f"cosine {target}": dataclasses.replace(default, rule="gradient", gradient_cosine=target)
        for target in OTHER_TARGETS
    }
    # Every setting is measured on the same batches, from the same warmed-up state.
    batches = range(WARM_UP_STEPS, WARM_UP_STEPS + MEASURED_STEPS)
    try:
        attention._restart(default, {}, frozen=False)
        for batch in range(WARM_UP_STEPS):
            step(batch)
        warm, sparse = engine.instances.state(), {}
        for name, sparsity in settings.items():
            attention._restart(sparsity, warm, frozen=False)
            sparse[name] = [step(batch) for batch in batches]
        attention._restart(default, {}, frozen=True)
        dense = [step(batch) for batch in batches]
    finally:
        attention._restart(*before)
    named = {key: value for key, value in vars(attention.sparsity).items() if value is not None}
    return summarise(engine.sizes["steps"], dense, sparse, named)


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()
