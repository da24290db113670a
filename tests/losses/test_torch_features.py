"""The losses inside torch's machinery: operator checks, compilation, checkpointing and in-place gradients."""

import subprocess
import sys

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

from mnmt.losses import CrossConSTLoss, consistency_loss, crossconst_loss
from mnmt_kernels.loss.op import row_gradients, row_losses
from mnmt_kernels.loss.terms import Terms, Work
from oracle import ALL_TERMS, CROSSCONST, assert_matches, assert_near, each_backend_once, expected, make_batch, run


@each_backend_once
@pytest.mark.parametrize("work", [0, Work.PAIRED | Work.KL_AB, Work.PAIRED | Work.MIXED], ids=["CE", "KL", "JS"])
def test_opcheck(backend, work):
    a, b, target = make_batch((2, 1 if backend.interpreted else 3, 21), device=backend.device)
    terms = list(Terms.needing(work))
    trains_b = bool(work & Work.KL_AB)
    b = b if work else None
    class_weight = None if work else torch.rand(21, device=backend.device)
    settings = (target, class_weight, None, terms, -100, Work.STATS, backend.name, None)
    losses, saved = row_losses(a, b, *settings)
    backward = (a, True, trains_b, b, target, class_weight, None, saved, torch.rand_like(losses), terms, backend.name)
    assert set(torch.library.opcheck(row_gradients.registered, backward).values()) == {"SUCCESS"}
    forward = (a.requires_grad_(), b.requires_grad_() if trains_b else b, *settings)
    assert set(torch.library.opcheck(row_losses.registered, forward).values()) == {"SUCCESS"}


@each_backend_once
@pytest.mark.parametrize(
    "options",
    [{"label_smoothing": 0.1, "smoothing": "fairseq", "inplace": True}, {"reduction": "none"}],
    ids=["fairseq in place", "none"],
)
def test_compiles_once_for_any_number_of_rows(backend, options):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(consistency_loss, backend=counter, fullgraph=True, dynamic=True)
    plain = {name: value for name, value in options.items() if name != "inplace"}
    counts = []
    for rows in (5, 6, 9):
        a, b, target = make_batch((rows, 33), device=backend.device)
        actual = run(compiled, [a, b], target, backend=backend.name, **ALL_TERMS, **options)
        assert_matches(actual, expected(a, b, target, **ALL_TERMS, **plain))
        counts.append(counter.frame_count)
    assert counts[0] == counts[-1]


@pytest.mark.parametrize("kind", [int, torch.tensor])
def test_inductor_with_a_module_stats_and_a_changing_normalizer(kind):
    torch.compiler.reset()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(CrossConSTLoss(return_stats=True), backend=counter, fullgraph=True, dynamic=True)
    counts = []
    for rows in (5, 7, 12):
        a, b, target = make_batch((rows, 33), device=device)
        loss, stats = compiled(a.requires_grad_(), b.requires_grad_(), target, normalizer=kind(rows + 20))
        wanted = expected(a, b, target, normalizer=rows + 20, **CROSSCONST)
        assert_matches([loss, *torch.autograd.grad(loss, [a, b])], wanted)
        assert stats.tokens == (target >= 0).sum()
        counts.append(counter.frame_count)
    assert counts[0] == counts[-1]


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(backend, reentrant):
    a, b, target = make_batch((4, 50), device=backend.device)

    def step(a, b):
        return crossconst_loss(a * 1, b * 1, target, inplace=True, backend=backend.name)

    loss = checkpoint(step, a.requires_grad_(), b.requires_grad_(), use_reentrant=reentrant)
    loss.backward()
    assert_matches([loss, a.grad, b.grad], expected(a, b, target, **CROSSCONST))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(backend, mode):
    a, b, target = make_batch((4, 50), device=backend.device)
    wanted = expected(a, b, target, **CROSSCONST)[0]
    with mode():
        loss = crossconst_loss(a.requires_grad_(), b, target, inplace=True, backend=backend.name)
    assert not loss.requires_grad
    assert_near(loss, wanted, 3e-6)


def test_forward_mode_is_refused():
    a, b, target = make_batch((4, 50))
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda a: crossconst_loss(a, b, target), (a,), (b,))


class TestInplace:
    def test_gradients_take_the_place_of_the_logits(self, backend):
        a, b, target = make_batch((4, 50), device=backend.device)
        wanted = expected(a, b, target, **CROSSCONST)
        a, b = torch.cat([a, b]).chunk(2)
        actual = run(crossconst_loss, [a, b], target, inplace=True, backend=backend.name)
        assert_matches(actual, wanted)
        assert [g.data_ptr() for g in actual[1:]] == [a.data_ptr(), b.data_ptr()]

    @pytest.mark.parametrize("frozen", [0, 1])
    def test_a_side_without_a_gradient_is_kept(self, backend, frozen):
        *pair, target = make_batch((4, 50), device=backend.device)
        wanted, before = expected(*pair, target, **CROSSCONST), pair[frozen].clone()
        pair[1 - frozen].requires_grad_()
        crossconst_loss(*pair, target, inplace=True, backend=backend.name).backward()
        assert torch.equal(pair[frozen], before)
        assert_near(pair[1 - frozen].grad, wanted[2 - frozen], 3e-6)

    def test_an_op_that_saved_the_logits_raises(self, backend):
        x, b, target = make_batch((4, 50), device=backend.device)
        loss = crossconst_loss(x.requires_grad_().tanh(), b, target, inplace=True, backend=backend.name)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()

    def test_a_second_backward_raises(self, backend):
        a, b, target = make_batch((4, 50), device=backend.device)
        loss = crossconst_loss(a.requires_grad_() * 1, b, target, inplace=True, backend=backend.name)
        loss.backward(retain_graph=True)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()

    def test_checkpointing_spares_logits_that_another_op_saved(self, backend):
        x, b, target = make_batch((4, 50), device=backend.device)

        def step(x):
            return crossconst_loss(x.tanh(), b, target, inplace=True, backend=backend.name)

        checkpoint(step, x.requires_grad_(), use_reentrant=False).backward()
        a = x.detach().tanh()
        assert_near(x.grad, expected(a, b, target, **CROSSCONST)[1] * (1 - a.double() ** 2), 3e-6)


def test_import_loads_nothing_optional():
    code = "import sys, torch; before = set(sys.modules); import mnmt.losses; print(*set(sys.modules) - before)"
    loaded = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout.split()
    packages = {name.partition(".")[0] for name in loaded} - sys.stdlib_module_names
    assert packages <= {"mnmt", "mnmt_kernels", "torch", "typing_extensions"}
    assert all(name.startswith("mnmt.losses") for name in loaded if name.startswith("mnmt."))
