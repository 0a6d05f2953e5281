"""The check that `dsv train` makes of a recipe's job before it encodes any data."""

import shutil

import pytest

from dsv.errors import UsageError
from dsv.recipes import settings
from dsv.recipes.commands.check import check as check_job


def check(folder, model, keys):
    spec = settings.job_spec({"recipe": "tune", "model.pretrained": str(model)} | keys)
    (folder / "job").write_bytes(spec.SerializeToString())
    check_job(folder / "job", str(model))


@pytest.mark.parametrize("family", ["wan", "h3", "ltx_2_3"])
def test_wrong_layers_and_sample_sizes_are_found_without_data(family, request, tmp_path):
    model = request.getfixturevalue(family)[0]
    check(tmp_path, model, {"lora.rank": 4, "lora.layers": ["to_q"], "samples.size": "64x64"})
    for keys, message in (
        ({"lora.rank": 4, "lora.layers": ["mpl"]}, "lora.layers has 'mpl'"),
        ({"samples.size": "65x64"}, "size is '65x64'"),
        ({"samples.frames": 6}, "frames is 6"),
    ):
        with pytest.raises(UsageError, match=message):
            check(tmp_path, model, keys)


def test_a_distilled_ltx_pipeline_is_found_without_data(ltx_2_3, tmp_path):
    model = shutil.copytree(ltx_2_3[0], tmp_path / "ltx")
    (model / "scheduler/scheduler_config.json").write_text('{"use_dynamic_shifting": false}')
    with pytest.raises(UsageError, match="is distilled to a few steps"):
        check(tmp_path, model, {})
