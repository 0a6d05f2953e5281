"""What `dsv export` writes makes diffusers run sparse."""

from types import SimpleNamespace

import diffusers
import pytest
import torch

from dsv import load_sparse_attention
from reference.video_models import make_case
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
