"""Changes a running job's layout."""

from reference.trainer import Attempt

# Enough that a layout pushed after the third step arrives before the last.
STEPS = 18


def scattered_layout(version, ranks, heads):
    """Cuts every head unevenly over the ranks, with both ways of getting keys."""
    cuts = [0, 0.3, 0.45, 1]
    transfers = ["KEY_TRANSFER_ALL", "KEY_TRANSFER_SELECTED"]
    blocks = [
        {
            "items": [
                {
                    "head": head,
                    "query_begin": cuts[part],
                    "query_end": cuts[part + 1],
                    "rank": (block + head + part) % ranks,
                    "key_transfer": transfers[(head + block) % 2],
                }
                for head in range(heads)
                for part in range(3)
            ]
        }
        for block in range(2)
    ]
    return {"layout": {"version": version, "ranks": ranks, "blocks": blocks}}


def train_across_a_switch(job, folder, ranks, heads=5, **options):
    with Attempt(job, folder, ranks, **options) as run:
        run.wait_for_step(3)
        group = ranks // job.get("parallel", {}).get("data_parallel", 1)
        run.send(scattered_layout(1, group, heads))
        run.finish()
    versions = run.figures("layout_version")
    assert (versions[2], versions[-1]) == (0, 1)
    return run
