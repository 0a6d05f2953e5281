import pytest

from reference.torch_wan import WanConfig, random_wan
from reference.trainer import write_random_data

# Grids of 5x7x11, 3x3x5 and 1x3x3 tokens. The last is less than a group, so ranks go empty.
CLIPS = [(5, 14, 22), (3, 6, 10), (5, 14, 22), (1, 6, 6), (3, 6, 10), (5, 14, 22), (3, 6, 10)]
CONFIG = WanConfig(
    num_layers=2,
    num_attention_heads=5,
    attention_head_dim=32,
    ffn_dim=56,
    in_channels=4,
    text_dim=24,
    freq_dim=32,
)


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return write_random_data(tmp_path_factory.mktemp("data") / "clips", CLIPS, held_out=2)


@pytest.fixture(scope="session")
def pretrained(tmp_path_factory):
    return random_wan(CONFIG).save_pretrained(tmp_path_factory.mktemp("model") / "wan")


@pytest.fixture(scope="session")
def make_job(data, pretrained):
    """Builds a dense fp64 job; the keys of a section that is passed are laid over its own."""

    def make(**changes):
        job = {
            "data": str(data),
            "steps": 4,
            "seed": 7,
            "attention": "ATTENTION_DENSE",
            "model": {"pretrained": str(pretrained)},
            "training": {"precision": "PRECISION_FP64"},
            "optimizer": {"learning_rate": 1e-3},
            "sparsity": {
                "group_size": 32,
                "density": 0.4,
                "max_dense_steps": 2,
                "ramp_steps": 2,
                "dense_above": 1,
            },
        }
        for key, value in changes.items():
            job[key] = job.get(key, {}) | value if isinstance(value, dict) else value
        return job

    return make
