"""What the interpreter cannot show: the compiled kernels, which needs no GPU, and their behaviour on one."""

import collections
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from mnmt.losses import crossconst_loss
from oracle import CROSSCONST, assert_matches, assert_near, expected, make_batch, run

launch = pytest.importorskip("mnmt_kernels.gpu.launch")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(scope="module", params=["70", "80", "90"], ids="sm_{}".format)
def compiled(request):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("triton_targets.py"), request.param]
    kernels = list(map(json.loads, subprocess.check_output(command, env=environment).splitlines()))
    assert {kernel["kernel"] for kernel in kernels} == {"summarize", "finish", "gradients"}
    return kernels


def test_no_register_spills(compiled):
    assert [kernel for kernel in compiled if kernel["local_bytes"]] == []


def test_a_new_batch_shape_compiles_nothing(compiled):
    assert set(collections.Counter((kernel["case"], kernel["kernel"]) for kernel in compiled).values()) == {1}


def test_unaligned_rows_still_move_16_bytes_at_a_time(compiled):
    for kernel in compiled:
        if kernel["kernel"] != "finish" and "transposed" not in kernel["case"]:
            assert kernel["wide_loads"] >= 2, kernel
            assert kernel["wide_stores"] >= 2 or kernel["kernel"] == "summarize", kernel


def test_the_forward_loop_has_no_barrier_or_shuffle(compiled):
    assert {(k["loops"], k["exchanges_in_loops"]) for k in compiled if k["kernel"] == "summarize"} == {(1, 0)}


def test_only_the_small_kernel_asserts(compiled):
    assert all(kernel["asserts"] == (kernel["kernel"] == "finish") for kernel in compiled)


def test_few_rows_are_split_to_fill_the_card():
    assert 4 * launch.split(rows=4, tiles=62, processors=132) >= 132
    assert launch.split(rows=4096, tiles=62, processors=132) == 1


@needs_gpu
def test_no_host_synchronisation():
    a, b, target = make_batch((64, 1000), device="cuda")
    wanted = expected(a, b, target, **CROSSCONST)
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = run(crossconst_loss, [a, b], target)
        crossconst_loss(a, b, target, return_stats=True, normalizer=target.numel())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_matches(actual, wanted)


@needs_gpu
@pytest.mark.usefixtures("_much_gpu_memory")
def test_every_one_of_more_than_2_to_the_31_elements():
    """Whole rows of 8 GiB of logits, in place. They repeat 16 rows, so float64 need only see those."""
    repeats, (a, b, target) = 540, make_batch((16, 250_027), torch.float16, "cuda")
    loss, *gradients = expected(a, b, target, 1024.0, **CROSSCONST)
    many = [x.repeat(repeats, 1).requires_grad_() for x in (a, b)]
    assert many[0].numel() > 2**31
    actual = crossconst_loss(*many, target.repeat(repeats), inplace=True)
    for ours, wanted in zip(torch.autograd.grad(actual * 1024 * repeats, many), gradients, strict=True):
        for part in ours.view(-1, 16, 250_027).split(20):
            assert_near(part.float().mean(0), wanted, 2**-10)
    assert_near(actual, loss, 1e-5)


@needs_gpu
def test_on_a_side_stream_of_the_last_device():
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    stream = torch.cuda.Stream(device)
    with torch.cuda.stream(stream), torch.cuda.device(0):
        a, b, target = make_batch((64, 50_001), device=device)
        assert_matches(run(crossconst_loss, [a, b], target), expected(a, b, target, **CROSSCONST))


@needs_gpu
@pytest.mark.parametrize("name", ["triton", "torch"])
def test_a_wrong_target_trips_a_device_assertion(name):
    code = (
        "import torch; from mnmt.losses import cross_entropy; torch.set_default_device('cuda'); "
        f"print(cross_entropy(torch.zeros(1, 9), torch.tensor([9]), backend={name!r}).item())"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode != 0
    assert "device-side assert" in result.stderr
