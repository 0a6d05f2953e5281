import pytest
import torch

CELL = 8192


def draw(rows, heads=2):
    return (
        (torch.randn(2, rows, heads, 16) * torch.linspace(0.2, 3, 16) + 5)
        .bfloat16()
        .transpose(1, 2)
    )


def group(queries, keys, device):
    return [x.cpu() for x in torch.ops.dsv.group_by_content(queries.to(device), keys.to(device))]


@pytest.mark.parametrize("rows", [1, 17, 64, 495, CELL + 70])
def test_rows_move_within_their_cells_and_places_undo_that(device, rows):
    features = draw(rows)
    features[0, 0, 0, 3], features[1, 1] = torch.nan, 1
    *orders, distances = group(features, features, device)
    index = torch.arange(rows).expand(2, 2, -1)
    for order, places in zip(orders[::2], orders[1::2], strict=True):
        assert torch.equal(places.gather(2, order.long()), index.int())
        assert torch.equal(order // CELL, (index // CELL).int())
    assert distances.isfinite().all()


def test_hidden_clusters_become_runs(device):
    # Eight clusters at the corners of a box with unequal sides, their rows scattered.
    cluster = torch.randperm(512) % 8
    corners = torch.stack([(cluster >> bit & 1) * 4.0**bit for bit in range(3)], 1)
    features = (
        corners @ torch.linalg.qr(torch.randn(16, 3)).Q.T + 0.02 * torch.randn(512, 16)
    ).bfloat16()
    query_order, _, key_order, _, _ = group(features[None, None], features[None, None], device)
    for order in (query_order, key_order):
        runs = cluster[order.flatten()].view(8, 64)
        assert (runs == runs[:, :1]).all()


@pytest.mark.parametrize(("change", "most_moved"), [(1e-5, 0.001), (1e-3, 0.05)])
def test_features_that_move_a_little_leave_most_groups_as_they_were(change, most_moved):
    torch.manual_seed(0)
    centres = torch.randn(4, 40, 16) * torch.linspace(0.2, 3, 16)
    features = (centres[:, torch.randint(40, (4096,))] + 0.5 * torch.randn(4, 4096, 16))[None]
    moved = features * (1 + change * torch.randn_like(features))
    before, after = (group(rows, rows, "cpu")[1][0].long() // 256 for rows in (features, moved))
    # A group may change its number, so each is matched with the one that it overlaps most.
    overlaps = torch.zeros(4, 16 * 16).scatter_add_(1, before * 16 + after, torch.ones(4, 4096))
    assert 1 - overlaps.view(4, 16, 16).amax(2).sum() / (4 * 4096) < most_moved


def test_distances_are_those_from_each_runs_mean(device):
    features = draw(1000)
    _, _, order, _, distances = group(features, features, device)
    runs = features.float().take_along_dim(order.long()[..., None], 2).split(64, 2)
    expected = torch.cat([(run - run.mean(2, True)).norm(dim=3) for run in runs], 2)
    torch.testing.assert_close(distances.gather(2, order.long()), expected, rtol=0.02, atol=0.1)


def test_a_cell_is_ordered_alike_wherever_it_lies(device):
    features = draw(2 * CELL + 300, heads=1)
    whole = group(features, features, device)[0]
    part = group(features[:, :, CELL:], features, device)[0]
    assert torch.equal(part + CELL, whole[..., CELL:])


# On an H100, the last three give each cell four thread blocks, two and one.
@pytest.mark.parametrize(
    ("queries", "keys"),
    [
        (1, 5),
        (33, 100),
        (495, 3000),
        (CELL, 2 * CELL + 77),
        (3 * CELL + 4680, 4 * CELL + 2100),
        (8 * CELL + 4680, 8 * CELL),
    ],
)
def test_the_kernel_gives_its_twins_very_order(gpu, queries, keys):
    features = draw(queries), draw(keys)
    features[1][0, 0] = features[1][0, 0, :1]
    *orders, distances = group(*features, gpu)
    *expected_orders, expected_distances = group(*features, "cpu")
    assert all(map(torch.equal, orders, expected_orders))
    torch.testing.assert_close(distances, expected_distances)
