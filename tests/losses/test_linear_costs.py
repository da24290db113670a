"""What the linear losses spend: matrix products, and memory."""

import types

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from mnmt.losses import linear_crossconst_loss
from mnmt_kernels.loss.chunks import default_budget
from mnmt_kernels.loss.terms import Saved
from mnmt_kernels.matmul import products
from oracle import ALL_TERMS, run
from output_layers import SMALL, fused, make_layer, peak_memory


@pytest.mark.parametrize(
    ("options", "live", "row_products"),
    [
        ({}, [0, 1, 2], 6),  # three products, each over both sides
        ({"reduction": "none"}, [0, 1, 2], 8),
        ({}, [], 2),
        ({}, [0, 1], 4),
        ({}, [0], 3),
        ({"detach_paired": True}, [0, 1, 2], 4),
        ({"alpha": 0}, [0, 1, 2], 3),
    ],
    ids=str,
)
def test_the_work_in_matrix_products(options, live, row_products):
    (*tensors, _), target = make_layer((20,))
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as profiler:
        loss = linear_crossconst_loss(
            *(x.requires_grad_(i in live) for i, x in enumerate(tensors)), target, memory_budget=SMALL // 3, **options
        )
        if live:
            loss.sum().backward()
    first_matrix = {"aten::mm": 0, "aten::addmm": 1, "aten::addmm_": 1}
    shapes = [
        event.input_shapes[first_matrix[event.name] :] for event in profiler.events() if event.name in first_matrix
    ]
    assert sum(left[0] * left[1] * right[1] for left, right, *_ in shapes) == row_products * 15 * 16 * 301


@pytest.mark.parametrize(
    ("vocab", "layers", "card", "rows"),
    [(32_000, 1, 16, 3339), (250_027, 1, 80, 2048), (250_027, 2, 80, 2048), (250_027, 2, 16, 1039)],
)
def test_a_chunk_on_a_gpu_has_enough_rows_to_be_bound_by_arithmetic(monkeypatch, vocab, layers, card, rows):
    """Unless they would take much of the card, whose size is in GiB. The second layer is a teacher's."""
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: types.SimpleNamespace(total_memory=card << 30))
    weight = types.SimpleNamespace(device=torch.device("cuda"), shape=(vocab, 1024))
    assert default_budget(*[weight] * layers) // (layers * (2 * products.padded(vocab) + 16 * 1024)) == rows


@pytest.mark.parametrize("name", ["cpu", "torch"])
@pytest.mark.parametrize(
    ("dtype", "precision"), [(torch.float32, ""), (torch.bfloat16, ""), (torch.bfloat16, "half")], ids=str
)
@pytest.mark.parametrize("rows", [100, 1000])
def test_memory_stays_within_the_budget(request, name, dtype, precision, rows):
    is_forced = precision == "half" and products.product_dtype(torch.device("cpu"), dtype) != dtype
    if precision == "half":
        request.getfixturevalue("half_products")
    tensors, target = make_layer((rows,), vocab=4000, width=32, dtype=dtype)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        run(fused, tensors, target, backend=name, memory_budget=2**21, **ALL_TERMS)
    # On a chip without bfloat16 instructions, torch's product may take a float32 copy of its result. mnmt never asks
    # for such a product there, so where this test forces one, what it takes and gives back as it runs is not counted.
    peak = peak_memory(profiler.profiler.kineto_results.events(), outside_products=is_forced)
    beyond_gradients = peak - 4 * sum(x.numel() for x in tensors)
    assert (
        2**19 < beyond_gradients <= 2**21 + (4 * Saved.WIDTH + 32) * rows
    )  # each row's results, its index and its weight
