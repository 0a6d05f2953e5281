"""What the tests of the module and of diffusers' models share."""

import contextlib
from unittest import mock

import torch

from dsv import SparseAttention, Sparsity, enable_sparse_attention
from dsv.attention.engine import Engine

GRID = (5, 9, 11)
TOKENS = 5 * 9 * 11
RUN_STEPS = 1000


def make_attention(context_group=None, blocks=1, **settings):
    defaults = {"density": 0.55, "dense_above": 0.4, "group_size": 32, "max_dense_steps": 2}
    return SparseAttention(
        blocks=blocks,
        heads=3,
        head_dim=24,
        max_tokens=TOKENS,
        steps=RUN_STEPS,
        sparsity=Sparsity(**(defaults | {"ramp_steps": 0} | settings)),
        context_group=context_group,
    )


def make_inputs(seed, dtype=torch.float64, before=0, after=0):
    """Row-major tokens. Head 0 is diffuse; the others attend to their neighbours in the video."""
    generator = torch.Generator().manual_seed(seed)
    shape = (3, 2, 3, before + TOKENS + after, 24)
    query, key, value = torch.randn(shape, generator=generator, dtype=dtype)
    angles = torch.cartesian_prod(*map(torch.arange, GRID)) * 0.28
    place = torch.cat([angles.cos(), angles.sin()], 1)
    place = torch.nn.functional.pad(place, (0, 18, before, after))
    place = place * torch.tensor([0.0, 10, 13]).view(3, 1, 1)
    return [rows.requires_grad_() for rows in (0.2 * query + place, 0.2 * key + place, value)]


def train(attention, seeds, call=lambda attention, *arguments: attention(*arguments)):
    for seed in seeds:
        call(attention, *make_inputs(seed), GRID).square().sum().backward()
        report = attention.step()
    return report


def assert_same_state(first, second):
    assert first.state_dict()
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=1e-9, atol=1e-12)


@contextlib.contextmanager
def forward_passes():
    """Counts the times that keys are selected and attention's forward kernel runs."""
    with mock.patch.object(Engine, "forward", autospec=True, side_effect=Engine.forward) as spy:
        yield spy


class ForeignCheckpoint(torch.autograd.Function):
    """Works as DeepSpeed's and Megatron's checkpoints do."""

    @staticmethod
    def forward(context, function, *inputs):
        context.function = function
        context.save_for_backward(*inputs)
        return function(*inputs)

    @staticmethod
    def backward(context, gradient):
        inputs = [rows.detach().requires_grad_() for rows in context.saved_tensors]
        with torch.enable_grad():
            context.function(*inputs).backward(gradient)
        return None, *(rows.grad for rows in inputs)


def enable(model, context_group=None, **settings):
    defaults = {"density": 0.4, "dense_above": 1, "max_dense_steps": 1, "ramp_steps": 0}
    return enable_sparse_attention(
        model,
        max_tokens=5 * 7 * 9,
        steps=RUN_STEPS,
        sparsity=Sparsity(**(defaults | settings)),
        context_group=context_group,
    )


def loss_of(outputs):
    return sum((output * output.detach().flip(-1).cos()).mean() for output in outputs)


def results(model, *batches):
    """The outputs for some batches, and the gradients of one backward pass over all."""
    outputs = [output for inputs in batches for output in model(**inputs, return_dict=False)]
    model.zero_grad()
    loss_of(outputs).backward()
    gradients = {
        name: torch.zeros_like(weight) if weight.grad is None else weight.grad
        for name, weight in model.named_parameters()
    }
    return [output.detach() for output in outputs], gradients


def assert_same_results(ours, theirs):
    torch.testing.assert_close(ours[0], theirs[0], rtol=1e-4, atol=2e-5)
    assert ours[1].keys() == theirs[1].keys()
    largest = max(gradient.norm() for gradient in theirs[1].values())
    for name, gradient in theirs[1].items():
        assert (ours[1][name] - gradient).norm() <= 2e-4 * gradient.norm() + 1e-6 * largest, name
