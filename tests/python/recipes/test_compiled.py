"""On a GPU a recipe compiles its blocks, and its clips and captions still differ in size."""

import pytest
import torch
from torch._dynamo.utils import counters

from dsv.recipes.batch import Batch, Draws
from dsv.recipes.data import on_device
from dsv.recipes.placement import Mesh
from dsv.recipes.trainer import Trainer
from tests.support.recipe_runs import SPARSE, build_objective, joined, randomise
from tests.support.tiny_audio_video import TEXT_DIM, h3_transformer, ltx_transformer
from tests.support.tiny_models import tiny_transformer

KEYS = SPARSE | {"recipe": "tune", "steps": 100, "lora.rank": 4, "training.min_timestep": 0.7}
# Each has a clip's latent frames, rows and columns, and its numbers of audio and text tokens.
# The first few differ in every size, and so leave the later ones nothing to compile.
FIRST_SIZES = [(3, 12, 16, 8, 5), (4, 14, 20, 11, 7)]
LATER_SIZES = [(4, 14, 20, 11, 9), (5, 18, 12, 13, 6)]


def random_batch(name, spec, frames, rows, columns, sounds, words):
    latents = {"video": torch.randn(1, 4, frames, rows, columns)}
    inputs = {"audio_mask": torch.ones(1, sounds), "fps": torch.tensor([[24.0]])}
    if name == "h3":
        latents["audio"] = torch.randn(1, 2, sounds, 4)
        inputs["text"] = torch.randn(1, words, TEXT_DIM)
    else:
        latents["audio"] = torch.randn(1, 1, sounds, 32)
        inputs |= {"text": torch.randn(1, words, 64), "audio_text": torch.randn(1, words, 16)}
    blank = {"text": torch.randn(1, 1, TEXT_DIM)}
    return Batch(*(on_device(tensors, spec) for tensors in (latents, inputs, blank)), 24)


def train_on_many_sizes(name, keys):
    """Returns each step's loss and gradient norm, and the number of graphs after it."""
    torch.manual_seed(0)
    torch.compiler.reset()
    counters.clear()
    with joined():
        transformer = h3_transformer() if name == "h3" else ltx_transformer("2.3")
        objective = build_objective(transformer, KEYS | keys, {}, (5, 18, 20))
        randomise(objective.student.weights(), seed=1)
        trainer, figures, graphs = Trainer(objective, Mesh(objective.spec)), [], []
        for step, sizes in enumerate(FIRST_SIZES + LATER_SIZES, start=1):
            metrics, _ = trainer.step(step, [random_batch(name, objective.spec, *sizes)])
            figures += [metrics["loss"], metrics["gradient_norm"]]
            graphs.append(counters["stats"]["unique_graphs"])
    return figures, graphs


def assert_compiled_blocks_train_alike(name, keys, tolerance):
    eager, _ = train_on_many_sizes(name, keys | {"training.compile": False})
    compiled, graphs = train_on_many_sizes(name, keys | {"training.compile": True})
    assert compiled == pytest.approx(eager, rel=tolerance)
    # All blocks share a graph for the first size and one for any size. H3 also makes a pass without
    # gradients, which needs two more.
    assert graphs[len(FIRST_SIZES) - 1] == graphs[-1] == (4 if name == "h3" else 2), graphs


@pytest.mark.parametrize("name", ["h3", "ltx"])
def test_new_sizes_of_clip_and_caption_need_no_new_graphs(name):
    with torch.compiler.set_stance(force_backend="eager"):
        assert_compiled_blocks_train_alike(name, {}, 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["h3", "ltx"])
def test_on_a_gpu_compiled_blocks_train_as_eager_ones_do(name):
    keys = {"scheduling.device": "gpu", "sparsity.group_size": 128, "training.offload_blocks": 1}
    assert_compiled_blocks_train_alike(name, keys, 0.03)


@pytest.mark.gpu
def test_a_distillation_update_never_waits_for_the_gpu():
    keys = KEYS | {"recipe": "distill", "scheduling.device": "gpu", "training.compile": False}
    keys |= {"sparsity.group_size": 128, "training.ema_decay": 0.9}
    transformer = tiny_transformer("wan-t2v", attention_head_dim=128)
    text = {"text": torch.randn(1, 5, transformer.config.text_dim, device="cuda")}
    batch = Batch({"video": torch.randn(1, 16, 4, 32, 32, device="cuda")}, text, text, 16)
    with joined():
        objective = build_objective(transformer, keys, text, (4, 32, 32))
        trainer = Trainer(objective, Mesh(objective.spec))
        for step in (1, 2):
            _, report = trainer.step(step, [batch])
        assert report.last_density < 0.7
        torch.cuda.set_sync_debug_mode("error")
        try:
            for index, (model, loss, _) in enumerate(objective.updates()):
                sum(loss(batch, Draws(index, index)).values()).backward()
                trainer.optimizers[model.name].update(3)
        finally:
            torch.cuda.set_sync_debug_mode("default")
