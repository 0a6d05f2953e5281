"""The code in docs/guides/own-loop.md runs, on a small model and small clips."""

import functools
import random
import re
from types import SimpleNamespace

import torch
from torch.nn.functional import scaled_dot_product_attention

import dsv
from tests.support.programs import ROOT

SETTINGS, *SCRIPT, CALIBRATE, WAN_SETUP, WAN_CALL = re.findall(
    r"^```python\n(.*?)^```", (ROOT / "docs/guides/own-loop.md").read_text(), re.M | re.S
)
# On clips this small, dense attention is faster and DSV would rightly keep it.
SPARSITY = dsv.Sparsity(density=0.5, dense_above=1)


def test_the_script_trains_saves_generates_and_calibrates(
    wan, demo_videos, prepare, tmp_path, monkeypatch, capsys
):
    prepare(demo_videos, "--model", wan[0], "--frames", 5, "--size", "128x128", "--max-clips", 1)
    monkeypatch.chdir(tmp_path)
    enable = functools.partial(dsv.enable_sparse_attention, sparsity=SPARSITY)
    monkeypatch.setattr(dsv, "enable_sparse_attention", enable, raising=False)
    random.seed(0)
    torch.manual_seed(0)
    names = {}
    exec(SETTINGS, names)
    small = {"MODEL": wan[0], "DEVICE": "cpu", "FRAMES": 5, "HEIGHT": 128, "WIDTH": 128}
    assert small.keys() < names.keys()
    names |= small | {"STEPS": 10}

    def run(block):
        exec(re.sub(r"steps=\d+", "steps=2", block), names)

    for block in SCRIPT:
        run(block)
    stages = re.findall(r"loss \d\.\d+, (\w+), density ([\d.]+)", capsys.readouterr().out)
    assert stages[0] == stages[-1] == ("dense", "1.00")
    assert min(float(density) for _, density in stages) <= 0.5
    assert names["tokens"] == names["video"][0, 0].numel() // 4
    assert (tmp_path / "run/pytorch_lora_weights.safetensors").is_file()
    assert names["attention"].step().density <= 0.5
    assert names["frames"].shape == (5, 128, 128, 3)

    run(CALIBRATE)
    assert names["report"].density <= 0.5
    assert (tmp_path / "calibrated/dsv_attention.safetensors").is_file()


def test_the_lines_for_the_wan_authors_model():
    layers = [SimpleNamespace(window_size=(-1, -1), training=True) for _ in range(2)]
    blocks = [SimpleNamespace(self_attn=layer) for layer in layers]
    model = SimpleNamespace(blocks=blocks, num_heads=2, dim=48)
    names = {"dsv": dsv, "model": model, "tokens": 60, "STEPS": 100}
    exec(WAN_SETUP, names)
    q, k, v = rows = torch.randn(3, 1, 64, 2, 24)
    names |= {"q": q, "k": k, "v": v}
    names |= {"grid_sizes": torch.tensor([[3, 4, 5]]), "seq_lens": torch.tensor([60])}
    expected = scaled_dot_product_attention(*rows[:, :, :60].transpose(2, 3)).transpose(1, 2)
    for layer in layers:
        exec(WAN_CALL, names := names | {"self": layer})
        torch.testing.assert_close(names["x"][:, :60], expected)
    assert names["attention"].step().predictor_loss > 0
