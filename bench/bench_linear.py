"""The losses that never hold the logits, beside their bare matrix products and beside projection plus textbook loss.

Those named `real` time the products in bytes on real models' states. They need --multi30k for text, and download GPT-2
and XLM-R large.
"""

import functools

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import peers
import real_states
from loss_cases import described, states_and_weight, training
from measure import DEVICE, HALF, OURS, Contender
from mnmt.losses import linear_cross_entropy, linear_crossconst_loss
from mnmt_kernels.cpu import ISAS
from mnmt_kernels.loss.chunks import default_budget
from mnmt_kernels.matmul.products import multiply, product_dtype
from real_states import Turn

SHAPES = [(4096, 512, 32_000), (512, 1024, 250_027)]  # rows, width, vocabulary


def make_inputs(shrink, shape, dtype, sides):
    shape = [shrink(size) for size in shape]
    tensors, target = states_and_weight(*shape, dtype, sides)
    # Half-precision gradients are summed in float32, and for a moment both copies exist.
    sizes = {"float32 gradients": sum(x.numel() for x in tensors) * 4, "budget": default_budget(tensors[-1])}
    return tensors, target, described(*shape, dtype=dtype), sizes


def bare_products(tensors, dtype):
    """Logits, hidden gradient and weight gradient, each one call over all rows, into memory that is already there.

    They go where mnmt's own go: to torch, or in float32 on AMD's CPUs to mnmt's kernel.
    """
    hidden, weight = torch.cat(tensors[:-1]).detach().to(dtype), tensors[-1].detach().to(dtype)
    logits, grad_hidden, grad_weight = hidden @ weight.T, torch.zeros_like(hidden), torch.zeros_like(weight)

    def run():
        multiply(hidden, weight.T, logits)
        multiply(logits, weight, grad_hidden)
        multiply(logits.T, hidden, grad_weight)

    return Contender(run)


@pytest.mark.parametrize("dtype", [torch.float32, HALF], ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_crossconst(race, shrink, shape, dtype):
    tensors, target, case, sizes = make_inputs(shrink, shape, dtype, sides=2)
    # On a CPU without bfloat16 instructions, torch's own bfloat16 products take minutes. There the peers are given
    # the same shortcut as mnmt takes, and multiply in float32.
    fast = product_dtype(torch.device(DEVICE), dtype)

    def textbook(a, b, weight, target):
        weight = weight.to(fast)
        return peers.textbook(F.linear(a.to(fast), weight), F.linear(b.to(fast), weight), target)

    ours = functools.partial(linear_crossconst_loss, alpha=peers.ALPHA, label_smoothing=peers.SMOOTHING)
    contenders = {
        OURS: training(ours, tensors, target),
        "three products": bare_products(tensors, fast),
        "torch.compile": training(torch.compile(textbook, fullgraph=True), tensors, target),
        "eager": training(textbook, tensors, target),
    }
    race("linear_crossconst_loss", case + ("" if fast == dtype else " (products in float32)"), contenders, sizes=sizes)


def test_ten_times_the_rows(race, shrink):
    """For memory: beyond the gradients it should not grow."""
    tensors, target, case, sizes = make_inputs(shrink, (40_960, 512, 32_000), torch.float32, sides=2)
    race.memory_only("linear_crossconst_loss", case, training(linear_crossconst_loss, tensors, target), sizes=sizes)


@pytest.mark.parametrize("shape", SHAPES if DEVICE == "cuda" else SHAPES[:1], ids=str)
def test_cross_entropy(race, shrink, shape):
    dtype = product_dtype(torch.device(DEVICE), HALF)  # float32 on a CPU whose half-precision products are slow
    tensors, target, case, sizes = make_inputs(shrink, shape, dtype, sides=1)

    def textbook(hidden, weight, target):
        return F.cross_entropy(F.linear(hidden, weight).float(), target)

    losses = {OURS: linear_cross_entropy, "torch.compile": torch.compile(textbook), "eager": textbook}
    losses |= peers.fused_linear(vocab=len(tensors[-1]))
    contenders = {name: training(loss, tensors, target) for name, loss in losses.items()}
    race("linear_cross_entropy", case, contenders | {"three products": bare_products(tensors, dtype)}, sizes=sizes)


@pytest.fixture(scope="module", params=real_states.MODELS)
def real(request, tmp_path_factory):
    """The file of a model's states, and its description."""
    if DEVICE != "cpu" or not (multi30k := request.config.getoption("--multi30k")):
        pytest.skip("needs a machine without a GPU, and --multi30k=FOLDER")
    path = tmp_path_factory.mktemp("states") / "states.safetensors"
    torch.manual_seed(0)
    real_states.save(request.param, multi30k, path, request.config.getoption("--tiny"))
    given = load_file(path)
    yield path, f"{request.param}, {described(*given['a'].shape, len(given['weight']), dtype=torch.bfloat16)}"
    path.unlink()


@pytest.mark.parametrize("loss", ["CE", "CrossConST"])
def test_real_states(race, real, loss):
    path, case = real
    turns = {
        OURS: Turn(path, loss),
        "dense": Turn(path, loss, dense=True),
        "torch.compile": Turn(path, loss, compiled=True),
    }
    if loss == "CE":
        turns[f"distilling the top {real_states.K}"] = Turn(path, "top k")
    race.apart("On real states", f"{loss}, {case}", turns)


@pytest.mark.parametrize("isa", [isa for isa in ("avx512_vnni", "avx2") if isa in ISAS])
def test_real_states_as_on_a_chip_without_half_precision(race, real, isa):
    path, case = real
    turn = functools.partial(Turn, path, "CE", has_bfloat16=False, only_avx2=isa == "avx2")
    turns = {OURS: turn(), "dense, in float32": turn(dense=True)}
    race.apart("On real states, with no bfloat16 instructions", f"CE, {isa}, {case}", turns)


def test_real_errors(race, real):
    """Against float32, on the first rows. Under autocast no gradient is rounded at the end."""
    path, case = real
    given = {name: x if name in ("weight", "bias") else x[:256] for name, x in load_file(path).items()}
    given = {name: x.float() if x.is_floating_point() else x for name, x in given.items()}
    leaves = real_states.leaves_of("CrossConST", given)

    def results(is_half, **options):
        with torch.autocast("cpu", enabled=is_half):
            loss = real_states.loss_of("CrossConST", given, **options)
        return loss.detach(), *torch.autograd.grad(loss, leaves)

    def errors(loss, a, b, *layer):
        rows = (layer[-1] - wanted[-1]).norm(dim=1) / wanted[-1].norm(dim=1)
        pairs = zip((loss, a, b, layer[-1]), (*wanted[:3], wanted[-1]), strict=True)
        return [*((actual - right).norm() / right.norm() for actual, right in pairs), rows.nanmedian()]

    wanted = results(is_half=False)
    names = ["Loss", "Hidden gradient", "Paired gradient", "Weight gradient", "Its median row"]
    found = zip(names, errors(*results(True)), errors(*results(True, dense=True)), strict=True)
    table = "CrossConST's relative errors on 256 real rows: mnmt, dense"
    race.counts(table, case.split(",")[0], {name: f"{ours:.1e}, {dense:.1e}" for name, ours, dense in found})
