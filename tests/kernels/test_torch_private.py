"""Each private name of torch that mnmt uses still means what it did, in the installed torch."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from mnmt_kernels import torch_private


def in_a_dispatch_mode(function, x):
    with FlopCounterMode(display=False):
        function(x)


WATCHERS = {
    "jit.trace": lambda function, x: torch.jit.trace(function, x, check_trace=False),
    "dispatch mode": in_a_dispatch_mode,
    "vmap": lambda function, x: torch.func.vmap(function)(x),
    "grad": lambda function, x: torch.func.grad(function)(x),
}


@pytest.mark.filterwarnings("ignore:`torch.jit.trace")
@pytest.mark.parametrize("watcher", WATCHERS)
def test_whatever_watches_the_operators_is_seen(watcher):
    if watcher == "jit.trace" and not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no torch.jit.trace")
    seen = []

    def function(x):
        seen.append(torch_private.is_intercepted())
        return x.sum()

    WATCHERS[watcher](function, torch.ones(2))
    function(torch.ones(2))
    assert seen == [True, False]


@pytest.mark.parametrize("batched", [False, True])
def test_a_batched_gradient_is_told_from_a_plain_one(batched):
    seen = []
    x = torch.ones(2, requires_grad=True)
    y = 2 * x
    y.register_hook(lambda upstream: seen.append(torch_private.is_batched_gradient(upstream)))
    torch.autograd.grad(y, x, torch.eye(2) if batched else torch.ones(2), is_grads_batched=batched)
    assert seen == [batched]


def test_a_pool_that_is_not_recording_is_left_alone():
    """A torch without CUDA lacks the function, but its stubs declare it."""
    stubs = (Path(torch.__file__).parent / "_C" / "__init__.pyi").read_text()
    assert "def _cuda_endAllocateToPool(device: _int, mempool_id: tuple[_int, _int])" in stubs
    device = "cuda" if torch.cuda.is_available() else "cpu"
    before = torch.ones(3, device=device)
    torch_private.stop_allocating_to_pool(0, (0, 2**30))
    assert (before + 1).tolist() == [2, 2, 2]


def test_inductor_still_frees_the_workspaces_by_that_name():
    sources = (Path(torch.__file__).parent / "_inductor").glob("*graph_tree*.py")
    assert any(b"torch._C._cuda_clearCublasWorkspaces()" in path.read_bytes() for path in sources)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize(
    ("name", "activation"), [("none", torch.clone), ("relu", F.relu), ("gelu", F.gelu), ("swish", F.silu)]
)
def test_onednn_gives_the_exact_activation(name, activation):
    x, weight, bias = torch.randn(9, 4), torch.randn(50, 4), torch.randn(50)
    wanted = activation(F.linear(x.double(), weight.double(), bias.double()))
    actual = torch_private.onednn_linear(x, weight, bias, name)
    torch.testing.assert_close(actual.double(), wanted, atol=1e-5, rtol=0)  # GELU by tanh is off by 5e-4


def test_an_assertion_on_the_device_gives_its_message():
    torch_private.assert_on_device(torch.tensor(True), "it holds")
    with pytest.raises(RuntimeError, match="it fails"):
        torch_private.assert_on_device(torch.tensor(False), "it fails")
