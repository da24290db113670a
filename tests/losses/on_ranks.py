"""Run by test_ranks.py. Every rank draws the same whole problem, and compares its part with one process's result."""

import contextlib
import copy
import datetime
import functools
import importlib.util
import math
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from mnmt import losses
from oracle import ALL_TERMS, assert_near, best_classes, make_batch, run, textbook, textbook_distillation

VOCAB = 53
SPLITS = {2: [(17, 36), (53, 0)], 3: [(30, 1, 22), (0, 13, 40)]}
CAPPED = {"softcap": 7.0, "logit_scale": 1.2, "z_loss": 0.01, "label_smoothing": 0.1, "smoothing": "fairseq"}


def own(sizes):
    first = sum(sizes[: dist.get_rank()])
    return slice(first, first + sizes[dist.get_rank()])


def assert_same(actual, wanted):
    for value, right in zip(actual, wanted, strict=True):
        assert_near(value, right, 5e-6, floor=0.1)


def sliced_logits(sizes, backend):
    a, b, target = make_batch((2, 3, VOCAB))
    target[0, 0] = a[0, 0].argmax()
    part = own(sizes)
    options = {"return_stats": "tokens", "backend": backend}
    calls = [
        (losses.consistency_loss, {**ALL_TERMS, **CAPPED}),
        (losses.consistency_loss, {**ALL_TERMS, "ignore_index": -100, "reduction": "none"}),
        *((losses.distillation_loss, {"beta": beta, "temperature": 2.0, **CAPPED}) for beta in (0, 0.4, 1)),
    ]
    for function, more in calls:
        whole = [a.clone().requires_grad_(), b.clone().requires_grad_()]
        sliced = [x[..., part].clone().requires_grad_() for x in (a, b)]
        wanted, wanted_stats = function(*whole, target, **options, **more)
        loss, stats = function(*sliced, target, vocab_group=dist.group.WORLD, **options, **more)
        wanted.sum().backward()
        loss.sum().backward()
        assert_same([loss, *vars(stats).values()], [wanted, *vars(wanted_stats).values()])
        assert_same(
            [x.grad for x in sliced if x.grad is not None], [x.grad[..., part] for x in whole if x.grad is not None]
        )


def a_teachers_best_classes(sizes, backend):
    a, b, target = make_batch((5, VOCAB))
    indices, log_probs = best_classes(b, 6, 2.0)
    indices[0, 1] = -1
    target[2] = indices[2, 0]
    part = own(sizes)

    def loss(logits, target, **options):
        return losses.top_k_distillation_loss(logits, indices, log_probs, target, beta=0.4, temperature=2, **options)

    wanted, gradient = run(loss, [a], target, **CAPPED)
    options = {"vocab_group": dist.group.WORLD, "backend": backend, **CAPPED}
    assert_same(run(loss, [a[:, part]], target, **options), [wanted, gradient[:, part]])
    indices[0, 0] = VOCAB
    with pytest.raises(IndexError, match=rf"teacher_indices\[0\] holds {VOCAB}"):
        loss(a[:, part], target, **options)


def class_weights_whole_or_sliced(sizes, backend):
    a, _, target = make_batch((6, VOCAB))
    target = target.where(target >= 0, 2)  # an ignore_index that is a class
    class_weight = torch.rand(VOCAB)
    part = own(sizes)
    options = {"label_smoothing": 0.1, "ignore_index": 2}
    loss, gradient = run(F.cross_entropy, [a], target, weight=class_weight, **options)
    options |= {"vocab_group": dist.group.WORLD, "backend": backend}
    for given in (class_weight, class_weight[part]):
        actual = run(losses.cross_entropy, [a[:, part]], target, class_weight=given, **options)
        assert_same(actual, [loss, gradient[:, part]])


def a_slice_that_is_all_masked_and_rows_far_apart(sizes, backend):
    a, b, target = make_batch((4, VOCAB))
    a += torch.tensor([3e3, 0, -2e4, 9e3])[:, None]
    a[:, :31] = b[:, :31] = -math.inf
    target = target.where(target < 0, 40)
    part = own(sizes)
    loss, *gradients = run(textbook, [a.double(), b.double()], target, **ALL_TERMS)
    options = {"vocab_group": dist.group.WORLD, "backend": backend, **ALL_TERMS}
    actual = run(losses.consistency_loss, [a[:, part], b[:, part]], target, **options)
    assert_same(actual, [loss, *(gradient[:, part] for gradient in gradients)])

    a[2] = b[2] = 0
    a[2, 52] = math.nan  # on one rank, and every rank's loss scaler must see it
    loss, gradient, _ = run(losses.consistency_loss, [a[:, part], b[:, part]], target, **options)
    assert not loss.isfinite()
    assert not gradient[2].isfinite().all() or part.start == part.stop


def sliced_layers(sizes, backend):
    a, b, target = make_batch((9, 8), scale=1.0)
    target = target.where(target < 0, torch.randint(VOCAB, (9,)))
    weight = torch.randn(VOCAB, 8)
    bias = torch.randn(VOCAB)
    teacher_hidden = torch.randn(9, 12)
    teacher_weight = torch.randn(VOCAB, 12)
    top = losses.linear_top_k(teacher_hidden / 3, teacher_weight, 5)

    def results(part, **options):
        def paired(a, b, weight, bias, target):
            return losses.linear_rdrop_loss(a, b, weight, target, bias=bias, reduction="none", **CAPPED, **options)

        def distilled(a, weight, bias, target):
            tensors = (a, weight, teacher_hidden, teacher_weight[part], target)
            return losses.linear_distillation_loss(*tensors, bias=bias, beta=0.5, temperature=2, **options)

        def from_the_best(a, weight, bias, target):
            return losses.linear_top_k_distillation_loss(a, weight, *top, target, bias=bias, **options)

        layer = [weight[part], bias[part]]
        with_teachers = [run(loss, [a, *layer], target) for loss in (distilled, from_the_best)]
        return run(paired, [a, b, *layer], target, torch.arange(9)), *with_teachers

    part = own(sizes)
    budget = (15_000 if backend == "torch" else 2000) * (1 + dist.get_rank())  # which would give other chunks
    actual = results(part, vocab_group=dist.group.WORLD, backend=backend, memory_budget=budget)
    for ours, (*shared, grad_weight, grad_bias) in zip(actual, results(slice(None)), strict=True):
        assert_same(ours, [*shared, grad_weight[part], grad_bias[part]])


def only_a_few_floats_a_row_and_the_hidden_gradient_are_sent():
    hidden = torch.randn(10, 8)
    weight = torch.randn(5000, 8)
    with contextlib.ExitStack() as stack:
        gather, reduce = (
            stack.enter_context(mock.patch.object(dist, name, wraps=getattr(dist, name)))
            for name in ("all_gather", "all_reduce")
        )
        run(losses.linear_cross_entropy, [hidden, weight], torch.arange(10), vocab_group=dist.group.WORLD)
    assert [call.args[1].shape for call in gather.call_args_list] == [(17, 10)]
    assert [call.args[0].shape for call in reduce.call_args_list] == [(), (10, 8)]


def every_rank_fails_if_one_does():
    a, _, target = make_batch((4, 10))
    is_last = dist.get_rank() == dist.get_world_size() - 1
    faults = [
        ({"logits": a[:3], "target": target[:3]}, ValueError, r"the shape of the rows is \(4,\) on rank 0 and \(3,\)"),
        ({"target": target.clamp(max=0)}, ValueError, "target's checksum"),
        ({"target": target[:3]}, ValueError, r"target has shape \(3,\)"),
        ({"logits": a.half()}, ValueError, "the dtype"),
        ({"logits": a.long()}, TypeError, "logits must be float32"),
        ({"label_smoothing": 0.1}, ValueError, "label_smoothing is 0.0 on rank 0 and 0.1"),
        ({"reduction": "avg"}, ValueError, "reduction must be one of"),
        ({"normalizer": 4}, ValueError, "normalizer is None on rank 0 and 4.0"),
        ({"sharding": "Data"}, TypeError, "no option sharding"),
        ({"logits": a.double(), "backend": "cpu"}, RuntimeError, 'backend="cpu" .*float64'),
        ({"class_weight": torch.ones(10)}, ValueError, "whether there is a class_weight"),
    ]
    good = {"logits": a, "target": target, "vocab_group": dist.group.WORLD}
    for change, error, message in faults:
        with pytest.raises(error, match=message):
            losses.cross_entropy(**good | (change if is_last else {}))
    vocab = 10 * dist.get_world_size()
    with pytest.raises(IndexError, match=rf"target\[0\] is {vocab}, .*\[0, {vocab}\)"):
        losses.cross_entropy(**good | {"target": torch.full((4,), vocab)})
    with pytest.raises(ValueError, match="class_weight has 7 weights on rank"):
        losses.cross_entropy(**good, class_weight=torch.ones(7 if is_last else 10))
    with pytest.raises(ValueError, match="no rank of vocab_group has any class"):
        losses.cross_entropy(**good | {"logits": a[:, :0]})
    budget = 10 if is_last else None
    typo = "Data" if is_last else None
    with pytest.raises(ValueError, match="is too small"):
        losses.linear_cross_entropy(a, torch.eye(10), target, vocab_group=dist.group.WORLD, memory_budget=budget)
    with pytest.raises(ValueError, match="sharding must be one of"):
        losses.linear_cross_entropy(a, torch.eye(10), target, vocab_group=dist.group.WORLD, sharding=typo)
    hidden = a.flip(0) if is_last else a
    with pytest.raises(ValueError, match=r"hidden on rank \d is not that on rank 0"):
        losses.linear_distillation_loss(hidden, torch.eye(10), hidden, torch.eye(10), vocab_group=dist.group.WORLD)
    wanted = F.cross_entropy(a.repeat(1, dist.get_world_size()), target)
    assert_same([losses.cross_entropy(**good)], [wanted])  # the ranks are still in step


def tensor_parallel():
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    head = nn.Linear(8, VOCAB)
    hidden, _, target = make_batch((6, 8))
    teacher_weight = torch.randn(VOCAB, 8)
    teacher = F.linear(hidden, teacher_weight)
    wanted = run(
        lambda x, w, b, target: textbook_distillation(F.linear(x, w, b), teacher, target),
        [hidden, head.weight, head.bias],
        target,
    )
    style = ColwiseParallel(output_layouts=Shard(-1), use_local_output=False)
    parallelize_module(head, mesh, style)

    def check(loss_of):
        x = hidden.clone().requires_grad_()
        loss = loss_of(x)
        grad_x, *of_head = torch.autograd.grad(loss, [x, head.weight, head.bias])
        assert all(gradient.placements == (Shard(0),) for gradient in of_head)
        assert_same([loss, grad_x, *(gradient.full_tensor() for gradient in of_head)], wanted)

    def linear(x, **options):
        return losses.linear_distillation_loss(
            x, head.weight, hidden, teacher_weight, target, bias=head.bias, **options
        )

    with pytest.raises(TypeError, match='as under tensor parallelism, pass sharding="vocab"'):
        linear(hidden)
    check(lambda x: linear(x, sharding="vocab"))
    check(lambda x: linear(x, vocab_group=mesh.get_group()))
    check(lambda x: losses.distillation_loss(head(x), teacher, target))


def logits_split_by_rows():
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    a, _, target = make_batch((6, VOCAB))
    split = distribute_tensor(a, mesh, [Shard(0)])
    with pytest.raises(ValueError, match=r"pass logits\.to_local\(\) and those rows' targets"):
        losses.cross_entropy(split, target)
    rows = torch.arange(6).chunk(dist.get_world_size())[dist.get_rank()]
    assert_same([losses.cross_entropy(split.to_local(), target[rows])], [F.cross_entropy(a[rows], target[rows])])
    replicated = distribute_tensor(a, mesh, [Replicate()])
    assert_same([losses.cross_entropy(replicated, target)], [F.cross_entropy(a, target)])


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(8, 8)
        self.head = nn.Linear(8, VOCAB)

    def forward(self, x, target=None, **options):
        """With a target, the loss is inside the forward."""
        hidden = self.body(x).tanh()
        return hidden if target is None else self.loss(hidden, target, **options)

    def loss(self, hidden, target, **options):
        return losses.linear_cross_entropy(hidden, self.head.weight, target, bias=self.head.bias, **options)


def assert_trains_as_one_process(shard, step, replicas, replica, tolerance=5e-6):
    """Each of the `replicas` has rows of its own. Two micro-batches, so that the gradients must accumulate too."""
    plain = Network()
    model = shard(copy.deepcopy(plain))
    x = torch.randn(2, replicas, 5, 8)
    target = torch.randint(VOCAB, (2, replicas, 5))
    for micro_batch in range(2):
        F.cross_entropy(plain.head(plain(x[micro_batch])).flatten(0, 1), target[micro_batch].flatten()).backward()
        step(model, x[micro_batch, replica], target[micro_batch, replica]).backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert ours.grad.placements == ours.placements
        assert_near(ours.grad.full_tensor(), theirs.grad, tolerance)
    return model


def fsdp():
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    ranks = {"replicas": dist.get_world_size(), "replica": dist.get_rank()}

    def one_unit(model):
        return fully_shard(model, mesh=mesh, reshard_after_forward=True)

    def head_apart(model, **options):
        fully_shard(model.head, mesh=mesh, **options)
        return fully_shard(model, mesh=mesh, reshard_after_forward=True, **options)

    def kept_gathered(model):
        return fully_shard(model, mesh=mesh)

    def inside(model, x, target):
        return model(x, target, sharding="data")

    def outside(model, x, target):
        return model.loss(model(x), target, sharding="data")

    for shard in (one_unit, head_apart, kept_gathered):
        for step in (inside, outside):
            assert_trains_as_one_process(shard, step, **ranks)
    half = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    mixed = functools.partial(head_apart, mp_policy=half)
    head = assert_trains_as_one_process(mixed, inside, **ranks, tolerance=2**-6).head
    rows = torch.randn(dist.get_world_size(), 1, 8, dtype=torch.bfloat16)[dist.get_rank()]
    head_loss = losses.linear_cross_entropy(rows, head.weight, torch.tensor([0]), sharding="data")
    (gradient,) = torch.autograd.grad(head_loss, head.weight)
    assert not torch.equal(gradient.to_local(), gradient.to_local().bfloat16().float())  # it was averaged in float32
    with pytest.raises(TypeError, match='as under FSDP2, pass sharding="data"'):
        head_apart(Network())(torch.zeros(1, 8), torch.tensor([0]))


def fsdp_over_tensor_parallelism():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))

    def shard(model):
        parallelize_module(model.head, mesh["tensor"], ColwiseParallel())
        fully_shard(model.head, mesh=mesh["data"])
        return fully_shard(model, mesh=mesh["data"])

    with pytest.raises(ValueError, match=r'pass sharding="data" and .*mesh\.get_group\(\) as vocab_group'):
        shard(Network())(torch.zeros(1, 8), torch.tensor([0]), sharding="vocab")

    def step(model, x, target):
        return model(x, target, sharding="data", vocab_group=mesh["tensor"].get_group())

    assert_trains_as_one_process(shard, step, replicas=2, replica=mesh["data"].get_local_rank())


def replicas_of_shards():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "shards"))

    def shard(model):
        fully_shard(model.head, mesh=mesh)
        return fully_shard(model, mesh=mesh)

    def step(model, x, target):
        return model(x, target, sharding="data")

    assert_trains_as_one_process(shard, step, replicas=4, replica=dist.get_rank())


def main(folder):
    dist.init_process_group("gloo", timeout=datetime.timedelta(minutes=3))
    rank = dist.get_rank()
    ranks = dist.get_world_size()
    torch.manual_seed(0)
    if ranks == 4:
        fsdp_over_tensor_parallelism()
        replicas_of_shards()
    else:
        for sizes in SPLITS[ranks]:
            for backend in ("cpu", "torch"):
                sliced_logits(sizes, backend)
                a_teachers_best_classes(sizes, backend)
                class_weights_whole_or_sliced(sizes, backend)
                a_slice_that_is_all_masked_and_rows_far_apart(sizes, backend)
                sliced_layers(sizes, backend)
        only_a_few_floats_a_row_and_the_hidden_gradient_are_sent()
        every_rank_fails_if_one_does()
        tensor_parallel()
        logits_split_by_rows()
        fsdp()
    if ranks == 2 and not torch.cuda.is_available() and importlib.util.find_spec("triton"):
        import interpreter

        with interpreter.mended():
            class_weights_whole_or_sliced(SPLITS[2][0], "triton")
            a_slice_that_is_all_masked_and_rows_far_apart(SPLITS[2][0], "triton")
            sliced_layers(SPLITS[2][1], "triton")
    dist.destroy_process_group()
    Path(folder, f"passed.{rank}").touch()


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(sys.argv[1])
