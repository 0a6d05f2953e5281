"""Several ranks give what one does."""

import os

import pytest
import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

from dsv import TokenSequence
from reference.video_models import CASES, TEXT_TOKENS, make_case
from tests.python.attention.cases import (
    GRID,
    assert_same_results,
    enable,
    make_attention,
    make_inputs,
    results,
)
from tests.support.ranks import run_ranks

SEQUENCE = TokenSequence(GRID, before=9, after=70)
WHOLE_ONLY = ["helios", "kandinsky_5"]
SPLIT = [name for name in CASES if name not in WHOLE_ONLY]


def train_module(clips=(0, 1), context_group=None):
    attention = make_attention(context_group)
    for seed in range(3):
        whole = make_inputs(seed, before=9, after=70)
        shards = [attention.shard(rows[[*clips]], 2, SEQUENCE) for rows in whole]
        output = attention(*shards, SEQUENCE, global_counts=[(79, 30)[clip] for clip in clips])
        output = attention.gather(output, 2, SEQUENCE)
        output.square().sum().backward()
        attention.step()
    return output.detach(), torch.stack([rows.grad for rows in whole]), attention.state_dict()


def train_in_two_groups():
    """Each pair of ranks takes one of the two clips."""
    group, _ = distributed.new_subgroups(2)
    return train_module([distributed.get_rank() // 2], group)


def test_the_module_splits_clips_within_groups_and_pools_between_them():
    output, gradients, state = train_module()
    ranks = run_ranks(4, train_in_two_groups)
    for rank, (of_rank, _, state_of_rank) in enumerate(ranks):
        torch.testing.assert_close(of_rank[0], output[rank // 2])
        torch.testing.assert_close(state_of_rank["predictor.weight"], state["predictor.weight"])
        torch.testing.assert_close(state_of_rank, ranks[0][2], rtol=0, atol=0)
    torch.testing.assert_close(sum(rank[1] for rank in ranks) / 2, gradients)


def train_with_an_idle_rank(cache):
    """Each rank has timed its own kernels, and rank 1 does not run the model at first."""
    rank = distributed.get_rank()
    os.environ["XDG_CACHE_HOME"] = f"{cache}/{rank}"
    attention = make_attention(dense_above=None)
    attention.step()
    for seed in range(3):
        if rank == 0 or seed == 2:
            attention(*make_inputs(seed + rank), GRID).sum().backward()
        attention.step()
    timings = [file.read_text() for file in (cache / str(rank)).rglob("*") if file.is_file()]
    return attention.state_dict(), timings


def test_ranks_share_one_threshold_and_one_state_though_some_are_idle(tmp_path):
    (first, timings), (second, other_timings) = run_ranks(2, train_with_an_idle_rank, tmp_path)
    assert timings != other_timings
    assert first["steps_done"] == 3
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def two_steps(name, group=None, compiled=False):
    """A dense step and a sparse one. The second clip is so small that some rank holds no video."""
    model, inputs = make_case(name)
    small = make_case(name, (3, 3, 5))[1]
    attention = enable(model, group, group_size=32)
    model.enable_gradient_checkpointing()
    blocks = getattr(model, "blocks", None) or model.transformer_blocks
    rows = []
    if compiled:
        for block in blocks:
            block.compile(fullgraph=True, backend="aot_eager")
    else:
        feed_forward = getattr(blocks[-1], "ffn", None) or blocks[-1].ff

        # Once the hook has gone, the families that allow it reorder their tokens only once.
        def count_rows(_, args):
            rows.append(args[0].shape[1])
            hook.remove()

        hook = feed_forward.register_forward_pre_hook(count_rows)
    steps = []
    for _ in range(2):
        steps.append(results(model, inputs) if compiled else results(model, inputs, small))
        attention.step()
        for gradient in steps[-1][1].values() if group else ():
            distributed.all_reduce(gradient.div_(group.size()))
    return steps, rows[:1]


def every_family():
    by_name = {name: two_steps(name, distributed.group.WORLD) for name in SPLIT}
    return by_name | {"compiled": two_steps("cogvideox_15", distributed.group.WORLD, compiled=True)}


@pytest.fixture(scope="module")
def on_three_ranks():
    return run_ranks(3, every_family)


@pytest.mark.parametrize("name", SPLIT)
def test_each_rank_computes_its_share_and_the_mean_gradient_is_true(name, on_three_ranks):
    expected, (all_rows,) = two_steps(name)
    # CogVideoX passes the text, which every rank holds, through the video's layers.
    assert sum(rank[name][1][0] for rank in on_three_ranks) <= all_rows + 2 * TEXT_TOKENS
    for steps, (rows,) in (rank[name] for rank in on_three_ranks):
        assert rows < 0.55 * all_rows
        for ours, alone in zip(steps, expected, strict=True):
            assert_same_results(ours, alone)


def test_blocks_compile_whole_on_several_ranks(on_three_ranks):
    model, inputs = make_case("cogvideox_15")
    assert_same_results(on_three_ranks[2]["compiled"][0][0], results(model, inputs))


def beside_ddp():
    model, inputs = make_case("wan")
    wrapped = DistributedDataParallel(model)
    attention = enable(wrapped, distributed.group.WORLD)
    outputs, _ = results(wrapped, inputs)
    attention.step()

    own_noise = make_case("wan", seed=distributed.get_rank())[1]["hidden_states"]
    with pytest.raises(ValueError, match="passed different hidden_states; each must"):
        model(**inputs | {"hidden_states": own_noise})
    with pytest.raises(ValueError, match=r"take them with attention\.shard"):
        make_attention(distributed.group.WORLD)(*make_inputs(0), GRID)
    for name in WHOLE_ONLY:
        with pytest.raises(ValueError, match="cannot be split over ranks"):
            enable(make_case(name)[0], distributed.group.WORLD)
    with pytest.raises(ValueError, match="lacks the ranks"):
        attention.step(distributed.new_subgroups(1)[0])
    return outputs, {name: weight.grad for name, weight in model.named_parameters()}


def test_ddp_averages_the_ranks_to_the_true_gradient_and_misuse_is_refused():
    model, inputs = make_case("wan")
    for rank in run_ranks(2, beside_ddp):
        assert_same_results(rank, results(model, inputs))
