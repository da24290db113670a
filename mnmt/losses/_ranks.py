"""A call whose vocabulary is split over ranks. They compare their arguments first, so that all fail or none does."""

import math
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from mnmt.losses import _call, _dtensors
from mnmt.losses._call import Call, Weigh
from mnmt.losses._inputs import Hidden, Inputs, Logits
from mnmt_kernels.loss import backends, shards
from mnmt_kernels.loss.plan import check_targets
from mnmt_kernels.loss.top_k import UNUSED, check_indices

_IGNORED = -1  # a slice's target for a row that is ignored. The caller's ignore_index may be one of its columns
_NOT_COMPARED_AS_GIVEN = ("normalizer", "class_weight", "vocab_group", "backend", "inplace", "memory_budget")
_ERRORS = {kind.__name__: kind for kind in (IndexError, NotImplementedError, TypeError, ValueError)}


class _Report(NamedTuple):
    """What a rank tells the others: its error, or its slice and what all must have in common."""

    error: tuple[str, str] | None = None  # its type's name, and its message
    classes: int = 0
    class_weights: int | None = None
    common: Mapping[str, str] = {}
    row_sums: Sequence[float] = ()  # of the hidden states, where no target shows that the rows are the same


@torch.compiler.disable
def prepare(inputs: Inputs, weigh: Weigh, given: Mapping[str, Any]) -> tuple[Inputs, Call]:
    """`_prepare.prepare`, for a call with a DTensor or a `vocab_group`."""
    group = _dtensors.vocab_group(inputs, given)
    class_weight = given.get("class_weight")
    if isinstance(class_weight, DTensor):
        given = {**given, "class_weight": class_weight.full_tensor()}
    if group is None:
        inputs = _dtensors.to_local(inputs, None, given.get("sharding"))
        return inputs, _call.check(inputs, weigh, given)

    try:
        inputs = _dtensors.to_local(inputs, group, given.get("sharding"))
        call = _call.check(inputs, weigh, given, is_slice=True)
        _, rows = inputs.rows()
        backends.choose(call.options.backend, rows.device, rows.dtype)  # one that cannot run raises
        own = _report(inputs, call)
    except Exception as error:
        _exchange(_Report(error=(type(error).__name__, str(error))), group)
        raise
    reports = _exchange(own, group)
    _compare(reports)
    inputs, call = _for_slice(inputs, call, [report.classes for report in reports], group)
    return inputs if inputs.classes() else inputs.with_masked_class(), call


def _report(inputs: Logits | Hidden, call: Call) -> _Report:
    options = call.options
    target = _call.target_of(inputs)
    trained = [name for name, x in inputs._asdict().items() if isinstance(x, Tensor) and x.requires_grad]
    common = {
        "the shape of the rows": tuple(target.shape),
        "target's checksum": _checksum(target) if call.has_target else None,
        "teacher_indices' checksum": None if inputs.teacher_indices is None else _checksum(inputs.teacher_indices),
        "the loss's weights": call.weights,
        "the inputs that require a gradient": trained if torch.is_grad_enabled() else [],
        "normalizer": None if options.normalizer is None else float(options.normalizer),
        "whether there is a class_weight": options.class_weight is not None,
        **{name: value for name, value in options._asdict().items() if name not in _NOT_COMPARED_AS_GIVEN},
    }
    row_sums = []
    if isinstance(inputs, Logits):
        common["the dtype"] = inputs.logits.dtype
    else:
        common["the dtype"] = inputs.precision()
        common["hidden's width"] = inputs.hidden.shape[-1]
        if not call.has_target:
            row_sums = _row_sums(inputs.hidden)
    return _Report(
        classes=inputs.classes(),
        class_weights=None if options.class_weight is None else len(options.class_weight),
        common={name: str(value) for name, value in common.items()},
        row_sums=row_sums,
    )


def _checksum(classes: Tensor) -> int:
    return zlib.crc32(classes.long().cpu().contiguous().numpy().tobytes())


def _exchange(own: _Report, group: dist.ProcessGroup) -> list[_Report]:
    reports = [own] * group.size()
    dist.all_gather_object(reports, own, group=group)
    return reports


def _compare(reports: list[_Report]) -> None:
    """Every rank has the same reports, and so raises the same error."""
    for rank, report in enumerate(reports):
        if report.error is not None:
            kind, message = report.error
            raise _ERRORS.get(kind, RuntimeError)(f"rank {rank} of those that share the vocabulary failed: {message}")

    vocab = sum(report.classes for report in reports)
    if vocab == 0:
        raise ValueError("no rank of vocab_group has any class")
    for rank, report in enumerate(reports):
        for name, value in report.common.items():
            if value != reports[0].common.get(name):
                raise ValueError(
                    f"ranks that share a vocabulary must pass the same rows, global targets and options, but {name} "
                    f"is {reports[0].common.get(name)} on rank 0 and {value} on rank {rank}"
                )
        if _differ(report.row_sums, reports[0].row_sums):
            raise ValueError(
                f"ranks that share a vocabulary must pass the same rows, but hidden on rank {rank} is not that on "
                'rank 0. If each rank has its own rows, as under FSDP2, pass sharding="data"'
            )
        if report.class_weights not in (None, report.classes, vocab):
            raise ValueError(
                f"class_weight has {report.class_weights} weights on rank {rank}, which holds {report.classes} "
                f"of the {vocab} classes"
            )


def _row_sums(hidden: Tensor) -> list[float]:
    """Over half of the features, since all those of a layer norm's output add up to a constant."""
    return hidden.detach()[..., ::2].sum(-1, dtype=torch.float32).flatten().tolist()


def _differ(sums: Sequence[float], other_sums: Sequence[float]) -> bool:
    """By more than two ranks' rounding could explain."""
    return math.dist(sums, other_sums) > 0.05 * math.hypot(*sums)


def _for_slice(inputs: Inputs, call: Call, classes: list[int], group: dist.ProcessGroup) -> tuple[Inputs, Call]:
    """The inputs' classes and the call in terms of this rank's columns, given every rank's number of classes."""
    whole = _call.target_of(inputs)
    options = call.options
    vocab = sum(classes)
    first = sum(classes[: group.rank()])
    own = classes[group.rank()]
    columns = max(own, 1)  # an empty slice gets one masked class
    check_targets(whole.cpu(), vocab, options.ignore_index)

    def column_of(index: Tensor) -> Tensor:
        """As `Work.SLICED` has it, a class in another slice is one past the last column."""
        return (index - first).where((index >= first) & (index < first + own), columns)

    indices = inputs.teacher_indices
    if indices is not None:
        check_indices(indices.cpu(), whole.cpu(), vocab, options.ignore_index)
        indices = column_of(indices).masked_fill(indices == UNUSED, UNUSED)
    target = column_of(whole)
    if options.ignore_index is not None:
        target = target.masked_fill(whole == options.ignore_index, _IGNORED)
        options = options._replace(ignore_index=_IGNORED)

    class_weight = options.class_weight
    if class_weight is not None:
        if len(class_weight) == vocab:
            class_weight = class_weight[first : first + own]
        options = options._replace(class_weight=class_weight if own else class_weight.new_zeros(1))
    call = call._replace(options=options, vocab=vocab, share=own / vocab, group=shards.name_of(group))
    return inputs._replace(target=target, teacher_indices=indices), call
