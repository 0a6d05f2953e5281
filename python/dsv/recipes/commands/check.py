"""`dsv train`'s check of a recipe's job."""

from pathlib import Path

from dsv.encoders import open_encoder
from dsv.recipes import samples, setup
from dsv.v1.checkpoint_pb2 import DataSummary
from dsv.v1.job_spec_pb2 import JobSpec


def check(job: Path, encoders: str | None) -> None:
    """Refuses a wrong job before its data is encoded, which may take hours."""
    space = open_encoder(encoders, "cpu").space
    data = DataSummary(model=space.model, stride=space.stride, shape=(1, 1, 1))
    family = setup.open_family(JobSpec.FromString(job.read_bytes()), data)
    family.chosen_layers()
    samples.check(family)
