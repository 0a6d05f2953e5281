"""`precision: fp8` against bf16. A CPU imitates the products' rounding."""

import pytest
import torch

from reference.comparison import GRADIENT_IN_MOMENT
from reference.torch_wan import WanConfig, random_wan
from reference.trainer import read_slot, train

# e4m3 leaves about 4% in each product.
ALLOWED = 0.1


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    model = random_wan(WanConfig(2, 2, 32, 96, in_channels=4, text_dim=24, freq_dim=32))
    return model.save_pretrained(tmp_path_factory.mktemp("fp8") / "wan")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("lora_rank", "split"), [(0, 1), (8, 1), (0, 2)])
def test_gradients_are_near_those_of_bf16_and_validation_is_the_same(
    make_job, weights, tmp_path, device, lora_rank, split
):
    gradients, validations = [], []
    for precision in ("PRECISION_FP8", "PRECISION_BF16"):
        job = make_job(
            steps=1,
            model={"pretrained": str(weights)},
            lora={"rank": lora_rank},
            parallel={"tensor_parallel": split},
            training={"precision": precision, "batch_size": 2, "micro_batch_size": 2},
            optimizer=GRADIENT_IN_MOMENT | {"learning_rate": 1e-30},
        )
        run = train(job, tmp_path / precision, split, device=device)
        moments = read_slot(run.checkpoints()[-1], "moment1")
        gradients.append(torch.cat([moments[name] for name in sorted(moments)]))
        validations.append(run.all("step")[-1]["validation_loss"])
    assert 0.01 < (gradients[0] - gradients[1]).norm() / gradients[1].norm() < ALLOWED
    assert validations[0] == pytest.approx(validations[1], rel=1e-6)
