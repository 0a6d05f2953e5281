import json
import re
import subprocess
import sys
from statistics import mean

import pytest

from reference.plans import BUILD, PUBLISHED, plan

THREE_BLOCKS = PUBLISHED["heads_of_three_blocks"]
BY_DEPTH = PUBLISHED["blocks_of_2.7b"]


def run(*arguments):
    return subprocess.run(
        [BUILD / "bin/dsv", "plan", *map(str, arguments)], capture_output=True, text=True
    )


@pytest.mark.parametrize("gpus", [4, 8])
@pytest.mark.parametrize(
    "blocks",
    [*([block] for block in THREE_BLOCKS), [BY_DEPTH], [[each] * 16 for each in BY_DEPTH]],
)
def test_published_sparsities_balance_within_three_percent(blocks, gpus):
    assert plan(blocks, 131072, gpus)["imbalance"] <= 1.03


@pytest.mark.parametrize("heads", [*(block[:12] for block in THREE_BLOCKS), [0.9] * 12, [0] * 12])
def test_twelve_heads_balance_on_eight_gpus(heads):
    result = plan([heads], 131072, 8)
    assert result["imbalance"] <= 1.03
    assert result["comparison"]["ulysses"]["imbalance"] > 1.3


def test_figures_follow_from_the_work_items():
    result = plan([[0.0, 0.0, 0.0, 0.0, 0.0]], 65536, 4)
    (block,) = result["blocks"]
    loads = [0] * 4
    for item in block["items"]:
        loads[item["rank"]] += item["query_end"] - item["query_begin"]
    assert sum(loads) == pytest.approx(5)
    assert result["imbalance"] == pytest.approx(max(loads) / mean(loads))
    seconds = [rank["attention_seconds"] for rank in result["ranks"]]
    assert [each / sum(seconds) for each in seconds] == pytest.approx([load / 5 for load in loads])
    assert result["comparison"]["ulysses"]["imbalance"] == pytest.approx(2 / 1.25)
    assert result["step_seconds"] == result["comparison"]["dense"]["step_seconds"]


def test_the_plan_is_no_slower_than_the_layouts_beside_it():
    steps = {k: v["step_seconds"] for k, v in plan(THREE_BLOCKS, 260000, 32)["comparison"].items()}
    assert steps["planned"] <= steps["whole_head_hybrid"] < steps["ulysses"] < steps["dense"]


def test_links_and_nodes_are_priced():
    def on_links(*options):
        result = plan(THREE_BLOCKS, 131072, 16, *options)
        return result["comparison"]["planned"]["communication_seconds"]

    one_node = on_links("--gpus-per-node", "16")
    assert one_node < on_links() < on_links("--inter-node-gbps", "50")
    assert one_node < on_links("--gpus-per-node", "16", "--intra-node-gbps", "500")


def test_data_parallel_groups_plan_for_their_own_size():
    result = plan(THREE_BLOCKS, 131072, 32, "--set", "parallel.data_parallel=4")
    assert result["blocks"] == plan(THREE_BLOCKS, 131072, 8)["blocks"]


def mesh_for(model, tokens, gpus, *options):
    result = run("--model", model, "--tokens", tokens, "--gpus", gpus, "--json", *options)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_the_recommended_mesh_is_the_fastest_that_fits():
    result = mesh_for("wan-14b", 75600, 32, "--batch-size", 4)
    assert result["mesh"]["data_parallel"] == 4
    assert result["comparison"]["planned"]["bytes_between_nodes"] == 0
    for option in result["meshes"]:
        keys = (
            f"--set=parallel.{key}={option[key]}"
            for key in ("data_parallel", "tensor_parallel", "weight_shards")
        )
        named = mesh_for("wan-14b", 75600, 32, "--batch-size", 4, *keys)
        assert named["step_seconds"] == pytest.approx(option["step_seconds"])
        assert result["step_seconds"] * 0.98 <= named["step_seconds"]


def test_a_clip_too_long_for_one_gpu_is_shared_whatever_the_batch():
    result = mesh_for("wan-14b", 600000, 32, "--batch-size", 32)
    assert result["fits"]
    assert result["mesh"]["context_parallel"] > 1
    assert not all(option["fits"] for option in result["meshes"])


def test_a_plan_says_that_its_density_is_assumed_until_it_is_given_one(tmp_path):
    job = ("wan-1.3b", 32760, 1, "--set=sparsity.tolerance=0.01")

    def text(*options):
        return run("--model", job[0], "--tokens", job[1], "--gpus", *job[2:], *options).stdout

    assumed, measured = mesh_for(*job), mesh_for(*job, "--density", 0.5)
    assert (assumed["density"], assumed["density_assumed"]) == (0.125, True)
    assert (measured["density"], measured["density_assumed"]) == (0.5, False)
    assert measured["step_seconds"] > 1.3 * assumed["step_seconds"]
    assert "0.125, ASSUMED" in text()
    assert "0.5, from --density" in text("--density", 0.5)

    heads = [{"density": density, "sparsity": 0.99} for density in (0.25, 0.75) * 6]
    file = tmp_path / "of-a-job.json"
    file.write_text(json.dumps({"snapshot": {"blocks": [{"heads": heads}] * 30}}))
    of_job = mesh_for(*job, "--sparsity", file)
    assert of_job["density"] == pytest.approx(0.5)
    assert of_job["step_seconds"] == pytest.approx(measured["step_seconds"])


def test_a_lora_and_a_larger_gpu_each_let_a_large_model_fit():
    assert not mesh_for("wan-14b", 32760, 2)["fits"]
    assert mesh_for("wan-14b", 32760, 2, "--set=lora.rank=32")["fits"]
    assert mesh_for("wan-14b", 32760, 2, "--gpu-type", "h200")["fits"]


def test_rows_are_kept_only_where_there_is_room():
    roomy, tight = (mesh_for("wan-14b", 75600, 32, "--memory-gib", gib) for gib in (78, 18))
    assert [roomy["blocks"][0]["keeps_rows"], tight["blocks"][0]["keeps_rows"]] == [True, False]
    sent = [each["comparison"]["ulysses"]["bytes_between_nodes"] for each in (roomy, tight)]
    assert sent[0] / sent[1] == pytest.approx(2 / 3)


def test_a_job_that_does_not_fit_is_told_what_would():
    def fit(tokens, gpus):
        return mesh_for("wan-14b", tokens, gpus, "--set=parallel.tensor_parallel=1")

    refused = fit(1200000, 8)
    assert not refused["fits"]
    ranks = int(re.findall(r"parallel.ranks: (\d+)", refused["advice"])[-1])
    tokens = int(re.search(r"at most (\d+) tokens", refused["advice"])[1])
    assert [fit(1200000, ranks - 1)["fits"], fit(1200000, ranks)["fits"]] == [False, True]
    assert [fit(tokens + 1, 8)["fits"], fit(tokens, 8)["fits"]] == [False, True]


@pytest.mark.parametrize(("tokens", "gpus"), [(1, 1), (1, 7), (300, 64), (131072, 8)])
def test_text_names_every_comparison_at_any_size(tokens, gpus):
    result = run("--model", "wan-1.3b", "--tokens", tokens, "--gpus", gpus)
    assert result.returncode == 0, result.stderr
    for text in ["Simulated", "0-29", "MEMORY", "dense", "Ulysses", "whole-head hybrid", "planned"]:
        assert text in result.stdout
    assert not re.search(r"\b(nan|inf)", result.stdout)


@pytest.mark.parametrize(
    ("contents", "options", "message"),
    [
        ("[[0.9, 1.5]]", [], "blocks[0][1] is 1.5"),
        ('[[0.9, "x"]]', [], "blocks[0][1]"),
        ("[0.9, 0.8]", [], "a list of blocks"),
        ("[[0.9], [0.9, 0.8]]", [], "as in the first block"),
        ("[]", [], "at least one block"),
        ("[[]]", [], "at least one head"),
        ("[[0.9", [], "not valid JSON"),
        ("[[0.9]]", ["--model", "wan-1.3b"], "30 blocks, or 1, of 12"),
        ("[[0.9]]", ["--model", "huge"], "wan-14b"),
        ("[[0.9]]", ["--gpu-type", "a100"], "allowed: H100, H200"),
        ("[[0.9]]", ["--density", "0.2"], "both given"),
        ("[[0.9]]", ["--density", "20"], "--density is 20"),
        ('{"snapshot": {"blocks": [{"heads": [{}]}]}}', [], "density"),
        ("[[0.9]]", ["--gpus-per-node", "0"], "--gpus-per-node is 0"),
        ("[[0.9]]", ["--inter-node-gbps", "nan"], "--inter-node-gbps"),
        ("[[0.9]]", ["--set", "parallel.data_parallel=3"], "data_parallel"),
    ],
)
def test_a_wrong_call_says_what_is_allowed(tmp_path, contents, options, message):
    (tmp_path / "heads.json").write_text(contents)
    result = run("--sparsity", tmp_path / "heads.json", "--tokens", 4096, "--gpus", 4, *options)
    assert result.returncode == 2
    assert message in result.stderr


def test_a_plan_that_cannot_be_written_fails():
    options = ["--model", "tiny", "--tokens", "1024", "--gpus", "2"]
    with open("/dev/full", "w") as full:
        assert subprocess.run([BUILD / "bin/dsv", "plan", *options], stdout=full).returncode == 1


def test_replay_times_every_rank():
    options = ["--device", "cpu", "--tokens", "1024", "--ranks", "2", "--repeats", "1"]
    output = subprocess.check_output(
        [sys.executable, "-m", "benchmarks.planner.replay_layout", *options], cwd=BUILD.parent
    )
    assert [len(block["rank_seconds"]) for block in json.loads(output)["blocks"]] == [2, 2, 2]
