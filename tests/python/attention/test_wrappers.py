"""A model with sparse attention works with accelerate's and diffusers' wrappers and loaders."""

import copy
import inspect
import pickle

import accelerate
import diffusers
import pytest
import torch
from diffusers.configuration_utils import register_to_config
from diffusers.hooks import HookRegistry, ModelHook

from dsv import get_sparse_attention
from reference.video_models import make_case
from tests.python.attention.cases import (
    GRID,
    assert_same_results,
    assert_same_state,
    enable,
    forward_passes,
    make_attention,
    make_inputs,
    results,
    train,
)


@pytest.fixture
def accelerator():
    yield accelerate.Accelerator(mixed_precision="bf16", cpu=True)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def prepared(accelerator, enabled_first):
    model, inputs = make_case("wan", (3, 4, 5))
    if enabled_first:
        enable(model)
    model = accelerator.prepare(model)
    if not enabled_first:
        enable(model)
    return model, inputs


@pytest.mark.parametrize("enabled_first", [False, True])
def test_a_copy_of_a_prepared_model_is_independent(accelerator, enabled_first):
    model, inputs = prepared(accelerator, enabled_first)
    expected = model(**inputs).sample.detach()
    copied = copy.deepcopy(model)
    torch.nn.init.zeros_(model.proj_out.weight)

    output = copied(**inputs).sample
    assert output.equal(expected)
    output.sum().backward()
    assert copied.proj_out.weight.grad is not None
    assert all(weight.grad is None for weight in model.parameters())
    assert get_sparse_attention(copied).step().stage == "sparse"
    assert get_sparse_attention(model).stage == "dense"


@pytest.mark.parametrize("enabled_first", [False, True])
def test_unwrapping_removes_autocast_and_keeps_sparse_attention(accelerator, enabled_first):
    plain, inputs = make_case("wan", (3, 4, 5))
    model, _ = prepared(accelerator, enabled_first)
    assert inspect.signature(model.forward) == inspect.signature(plain.forward)
    copied = copy.deepcopy(model)
    torch.nn.init.zeros_(model.proj_out.weight)
    unwrapped = accelerator.unwrap_model(copied, keep_fp32_wrapper=False)
    for each in (unwrapped, pickle.loads(pickle.dumps(unwrapped))):
        with forward_passes() as passes:
            assert_same_results(results(each, inputs), results(plain, inputs))
        assert passes.call_count == 2


def test_a_model_without_sparse_attention_has_no_handle():
    with pytest.raises(ValueError, match="not enabled on this model"):
        get_sparse_attention(make_case("wan")[0])


def add_hooks(model, kind):
    if kind == "model offload":
        accelerate.cpu_offload_with_hook(model, "cpu")
    elif kind == "sequential offload":
        accelerate.cpu_offload(model, "cpu")
    else:
        for module in (model, model.blocks[0].attn1):
            HookRegistry.check_if_exists_or_initialize(module).register_hook(ModelHook(), "hook")


@pytest.mark.parametrize("hooks_first", [False, True])
@pytest.mark.parametrize("kind", ["model offload", "sequential offload", "diffusers"])
def test_hooks_may_be_removed_and_added_again_as_a_pipeline_does(kind, hooks_first):
    model, inputs = make_case("wan", (3, 4, 5))
    expected = model(**inputs).sample
    if hooks_first:
        add_hooks(model, kind)
    enable(model)
    if not hooks_first:
        add_hooks(model, kind)
    for _ in range(2):
        with torch.no_grad(), forward_passes() as passes:
            torch.testing.assert_close(model(**inputs).sample, expected)
        assert passes.call_count == 2
        accelerate.hooks.remove_hook_from_module(model, recurse=True)
        if kind == "diffusers":
            model._diffusers_hook.remove_hook("hook")
        add_hooks(model, kind)


class Holder(diffusers.ModelMixin, diffusers.ConfigMixin):
    @register_to_config
    def __init__(self, width=2):
        super().__init__()
        self.layer = torch.nn.Linear(width, width)
        self.attention = make_attention()


@pytest.fixture
def saved(tmp_path):
    model = Holder()
    train(model.attention, range(3))
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    model.save_pretrained(tmp_path / "one file")
    return model


@pytest.mark.parametrize(
    ("folder", "options"),
    [(".", {}), ("one file", {}), ("one file", {"low_cpu_mem_usage": False})],
)
def test_from_pretrained_resumes_a_module_inside_a_model(saved, tmp_path, folder, options):
    loaded = Holder.from_pretrained(tmp_path / folder, **options)
    assert_same_state(loaded.attention, saved.attention)
    assert train(loaded.train().attention, [3]) == train(saved.attention, [3])
    assert not list(loaded.buffers())


def test_from_pretrained_in_half_precision(saved, tmp_path):
    inputs = make_inputs(9, torch.float32)
    loaded = Holder.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert loaded.attention.step().density == pytest.approx(
        saved.attention.step().density, abs=0.03
    )
    output, expected = (model.attention(*inputs, GRID) for model in (loaded, saved))
    assert (output - expected).norm() < 0.05 * expected.norm()

    with pytest.warns(UserWarning, match="does not fit in float16"):
        loaded = Holder.from_pretrained(tmp_path, dtype=torch.float16)
    assert loaded.attention.stage == "dense"
    assert loaded.attention(*inputs, GRID).isfinite().all()


def test_offloading_keeps_the_state_of_a_module_inside_a_model(saved):
    state = saved.attention.state_dict()
    accelerate.cpu_offload(saved, "cpu", offload_buffers=True)
    saved.attention(*make_inputs(9), GRID)
    torch.testing.assert_close(saved.attention.state_dict(), state)
