"""Sparse inference, from what `dsv export` or a loop of your own writes."""

import functools
from types import SimpleNamespace

import diffusers
import pytest
import torch

from dsv import (
    SparseAttention,
    Sparsity,
    enable_sparse_attention,
    load_sparse_attention,
    save_sparse_attention,
)
from reference.video_models import make_case
from tests.python.attention.cases import GRID, make_attention, make_inputs, train
from tests.release.stored import FILES


def test_an_export_runs_sparse_and_stays_as_it_is(programs, tmp_path):
    programs.dsv("export", FILES / "run", "--out", "export")
    model = diffusers.WanTransformer3DModel.from_pretrained(tmp_path / "export")
    torch.manual_seed(0)
    inputs = torch.randn(1, 3, 8, 32, 32), torch.tensor([500]), torch.randn(1, 4, 64)
    dense = model(*inputs).sample

    with pytest.raises(FileNotFoundError, match="writes it for a sparse run"):
        load_sparse_attention(model, FILES / "base")
    with pytest.raises(ValueError, match="not an attention file"):
        load_sparse_attention(model, FILES / "attention.safetensors")
    with pytest.raises(ValueError, match=r"is for a model of \{'blocks': 1"):
        load_sparse_attention(make_case("wan")[0], tmp_path / "export")

    (attention,) = load_sparse_attention(SimpleNamespace(transformer=model), tmp_path / "export")
    sparse = model.train()(*inputs).sample
    assert 1e-5 < (sparse - dense).norm() / dense.norm() < 0.05
    before = attention.state_dict()["predictor.weight"]
    assert attention.step().density == pytest.approx(0.5, abs=0.02)
    assert attention.state_dict()["predictor.weight"].equal(before)
    attention.force_dense = True
    torch.testing.assert_close(model(*inputs).sample, dense)


def test_a_loop_that_ended_dense_saves_what_runs_sparse(tmp_path):
    (model, inputs), (other, _) = make_case("wan"), make_case("wan")
    sparsity = Sparsity(density=0.4, dense_above=1, max_dense_steps=1, dense_finish_steps=1)
    attention = enable_sparse_attention(model, max_tokens=315, steps=3, sparsity=sparsity)
    with pytest.raises(ValueError, match="has not gone sparse yet"):
        save_sparse_attention(model, tmp_path)
    outputs = []
    for _ in range(3):
        outputs.append(model(**inputs).sample)
        attention.step()
    assert attention.stage == "dense"

    save_sparse_attention(model, tmp_path / "new")
    assert [file.name for file in (tmp_path / "new").iterdir()] == ["dsv_attention.safetensors"]
    load_sparse_attention(other, tmp_path / "new")
    assert load_sparse_attention(model, tmp_path / "new") == [attention]
    sparse = model(**inputs).sample
    assert sparse.equal(other(**inputs).sample)
    assert 1e-5 < (sparse - outputs[0]).norm() / outputs[0].norm() < 0.05


def test_two_experts_are_calibrated_without_training_and_saved(tmp_path):
    def pipeline():
        experts = [make_case("wan", seed=seed)[0].eval() for seed in range(2)]
        return SimpleNamespace(transformer=experts[0], transformer_2=experts[1])

    first, second, inputs = pipeline(), pipeline(), make_case("wan")[1]
    dense = [expert(**inputs).sample for expert in vars(first).values()]
    for expert in vars(first).values():
        attention = enable_sparse_attention(
            expert, max_tokens=315, steps=0, sparsity=Sparsity(density=0.4, dense_above=1)
        )
        report = attention.calibrate(functools.partial(expert, **inputs), steps=2)
        assert report.stage == "sparse"
        assert report.density <= 0.4
    save_sparse_attention(first, tmp_path)
    assert len(load_sparse_attention(second, tmp_path)) == 2
    for name, exact in zip(vars(first), dense, strict=True):
        output = getattr(second, name)(**inputs).sample
        assert output.equal(getattr(first, name)(**inputs).sample)
        assert not output.allclose(exact)

    with torch.no_grad():
        second.transformer(**inputs)
        after_the_other_expert = second.transformer_2(**inputs).sample
    torch.testing.assert_close(after_the_other_expert, output)


def test_a_module_saves_and_loads_itself_and_survives_a_failed_calibration(tmp_path):
    attention, trained = make_attention(), make_attention()
    for module in (attention, trained):
        train(module, range(2))
    with pytest.raises(ValueError, match="must run this model"):
        attention.calibrate(lambda: None, steps=2)
    assert train(attention, [2]) == train(trained, [2])

    attention.save(tmp_path / "mine.safetensors")
    loaded = SparseAttention(heads=3, head_dim=24, max_tokens=1, steps=0)
    loaded.load(tmp_path / "mine.safetensors")
    assert loaded(*make_inputs(9), GRID).equal(attention(*make_inputs(9), GRID))
