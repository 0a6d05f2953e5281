"""Random meshes, node maps and layouts."""

import itertools
from dataclasses import dataclass

from reference.comparison import CHECKPOINTING
from reference.trainer import Attempt

BLOCKS = 2


@dataclass
class Mesh:
    ranks: int
    parallel: dict
    nodes: list
    training: dict
    layout: dict

    def __str__(self):
        return f"{self.ranks} ranks on nodes {self.nodes}, {self.parallel}, {self.training}"

    def train(self, job, folder, **options):
        print(self)
        job = job | {"parallel": self.parallel, "training": job["training"] | self.training}
        with Attempt(job, folder, self.ranks, nodes=self.nodes, **options) as run:
            run.send({"layout": self.layout})
            run.finish()
        assert run.figures("layout_version")[-1] == 1
        [started] = run.all("started")
        assert started["mesh"] | self.parallel == started["mesh"]
        return run


def _divisors(number):
    return [each for each in range(1, number + 1) if number % each == 0]


def _random_items(random, ranks, heads):
    for head in range(heads):
        cuts = [0, *sorted(random.random() for _ in range(random.randrange(4))), 1]
        for begin, end in itertools.pairwise(cuts):
            yield {
                "head": head,
                "query_begin": begin,
                "query_end": end,
                "rank": random.randrange(ranks),
                "key_transfer": random.choice(["KEY_TRANSFER_ALL", "KEY_TRANSFER_SELECTED"]),
            }


def _random_nodes(random, ranks):
    """Even nodes, uneven ones, or ranks that are dealt out anyhow."""
    size = random.choice(_divisors(ranks))
    anyhow = [random.randrange(3) for _ in range(ranks)]
    return random.choice([[rank // size for rank in range(ranks)], sorted(anyhow), anyhow])


def random_mesh(random, *, most_ranks, heads, batch_size, splits, having=lambda *_: True):
    """`splits` are the sizes of tensor-parallel group that the model allows. `having` may narrow
    the choice, given the ranks, data_parallel, tensor_parallel and weight_shards."""
    shapes = [
        (ranks, groups, split, shards)
        for ranks in range(2, most_ranks + 1)
        for groups, split, shards in itertools.product(_divisors(ranks), repeat=3)
        if groups <= batch_size and split in splits
        if ranks % (groups * split) == 0 and shards % split == 0
    ]
    ranks, groups, split, shards = random.choice([shape for shape in shapes if having(*shape)])
    parallel = {
        "data_parallel": groups,
        "tensor_parallel": split,
        "weight_shards": shards,
        "accumulate_blocks": random.randint(0, BLOCKS),
    }
    training = CHECKPOINTING[random.choice(sorted(CHECKPOINTING))]
    training = training | {"micro_batch_size": random.randint(1, 2)}
    blocks = [{"items": list(_random_items(random, ranks // groups, heads))} for _ in range(BLOCKS)]
    layout = {"version": 1, "ranks": ranks // groups, "blocks": blocks}
    return Mesh(ranks, parallel, _random_nodes(random, ranks), training, layout)


# Between them, these take every group of a mesh.
def split_and_sharded(_ranks, _groups, split, shards):
    return shards > split > 1


def split_and_replicated(ranks, _groups, split, shards):
    return ranks > shards and split > 1


def sharded_and_replicated(ranks, _groups, split, shards):
    return ranks > shards > 1 and split == 1
