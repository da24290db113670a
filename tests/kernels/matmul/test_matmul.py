"""The float32 product on every instruction set, whoever made this CPU, against float64."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from mnmt.losses import linear_crossconst_loss
from mnmt_kernels.matmul import cpu
from mnmt_kernels.matmul.op import product
from oracle import CPU_PATHS, CROSSCONST, assert_near, run, textbook

pytestmark = pytest.mark.parametrize("backend", CPU_PATHS, indirect=True)
LAYOUTS = st.sampled_from(["rows", "transposed", "strided"])


def matrix(rows, columns, layout):
    """A view, with numbers all around it that must not be read."""
    if layout == "transposed":
        return matrix(columns, rows, "rows").T
    step = 2 if layout == "strided" else 1
    view = torch.full((rows + 1, step * columns + 3), torch.nan)[:rows, 1 : 1 + step * columns : step]
    return view.copy_(torch.randn(rows, columns))


@given(
    sizes=st.tuples(*3 * [st.integers(1, 40) | st.integers(230, 530)]),
    layouts=st.tuples(LAYOUTS, LAYOUTS),
    addend=st.sampled_from([None, "bias", "out"]),
    relu=st.booleans(),
)
@example(sizes=(500, 700, 300), layouts=("transposed", "rows"), addend="out", relu=False)
@example(sizes=(480, 512, 256), layouts=("transposed", "transposed"), addend="bias", relu=True)
def test_any_shape_and_strides(backend, sizes, layouts, addend, relu):
    torch.manual_seed(0)
    rows, depth, columns = sizes
    left, right, bias = matrix(rows, depth, layouts[0]), matrix(depth, columns, layouts[1]), torch.randn(columns)
    around = torch.randn(rows + 1, columns + 1)
    before, out = around.clone(), around[:rows, :columns]
    wanted = left.double() @ right.double() + {None: 0, "bias": bias, "out": out}[addend]
    cpu.multiply_into(out, left, right, bias=bias if addend == "bias" else None, add=addend == "out", relu=relu)
    assert_near(out, wanted.relu() if relu else wanted, 1e-6, floor=depth**0.5)
    assert torch.equal(around[rows], before[rows])
    assert torch.equal(around[:, columns], before[:, columns])


@pytest.mark.parametrize("relu", [False, True])
def test_gradients_and_any_thread_count(backend, set_threads, relu):
    leaves = [torch.randn(shape, requires_grad=True) for shape in ((300, 70), (50, 70), (50,))]
    upstream, results = torch.randn(300, 50), []
    for threads in (1, 3):
        set_threads(threads)
        y = product(leaves[0], leaves[1].T, leaves[2], relu)
        results.append([y, *torch.autograd.grad(y, leaves, upstream)])
    assert all(map(torch.equal, results[0][:3], results[1][:3]))  # the bias's is torch's own sum
    y = torch.nn.functional.linear(*(x.double() for x in leaves))
    y = y.relu() if relu else y
    for ours, right in zip(results[0], [y, *torch.autograd.grad(y, leaves, upstream.double())], strict=True):
        assert_near(ours, right, 1e-6)


def test_relu_keeps_nan(backend):
    assert product(torch.full((13, 3), torch.nan), torch.ones(3, 33), None, True).isnan().all()


def test_the_linear_loss_through_it(backend, monkeypatch):
    calls = []
    multiply_into = cpu.multiply_into
    monkeypatch.setattr(cpu, "beats_mkl", lambda: True)
    monkeypatch.setattr(cpu, "multiply_into", lambda *x, **options: calls.append(multiply_into(*x, **options)))
    tensors, target = [*torch.randn(2, 300, 40), torch.randn(1001, 40) / 6], torch.randint(1001, (300,))

    def plain(a, b, weight, target):
        return textbook(a @ weight.T, b @ weight.T, target, **CROSSCONST)

    wanted = run(plain, [x.double() for x in tensors], target)
    for ours, right in zip(run(linear_crossconst_loss, tensors, target), wanted, strict=True):
        assert_near(ours, right, 5e-6)
    assert len(calls) == 2 * 3  # two chunks


def test_opcheck(backend):
    tensors = [torch.randn(shape, requires_grad=True) for shape in ((5, 3), (3, 4), (4,))]
    assert set(torch.library.opcheck(product.registered, (*tensors, True)).values()) == {"SUCCESS"}
