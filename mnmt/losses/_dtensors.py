"""From DTensors to the plain tensors that the kernels take, with gradients that find their way back.

A mesh dimension is one of two kinds. Along the vocabulary's, each rank keeps its slice of the classes. Along any
other, a tensor is gathered, and its gradient is averaged if `sharding="data"` says that the ranks have different rows.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from mnmt.losses import _options
from mnmt.losses._inputs import Hidden, Inputs, Logits

_LOGITS = ("logits", "paired_logits", "teacher_logits")
#: A teacher's tensors that have no axis of classes.
_OF_ROWS = ("teacher_hidden", "teacher_indices", "teacher_log_probs")
#: Each parameter of an output layer, and the hidden states that it multiplies.
_PARAMETERS = {
    "weight": "hidden",
    "bias": "hidden",
    "teacher_weight": "teacher_hidden",
    "teacher_bias": "teacher_hidden",
}


def vocab_group(inputs: Logits | Hidden, given: Mapping[str, Any]) -> "dist.ProcessGroup | None":
    """The ranks that share the vocabulary: those that the caller named, or those over which a DTensor splits it."""
    _options.check("vocab_group", given.get("vocab_group"))
    if given.get("vocab_group") is not None:
        return given["vocab_group"]
    _options.check("sharding", given.get("sharding"))
    if isinstance(inputs, Logits):
        return _splitting_classes("logits", inputs.logits)
    if given.get("sharding") == "vocab":
        return _splitting_classes("weight", inputs.weight)
    return None


def to_local(inputs: Inputs, group: "dist.ProcessGroup | None", sharding: str | None) -> Inputs:
    """The inputs as plain tensors, which hold this rank's slice of the classes if there is a `group`."""
    tensors: dict[str, Any] = inputs._asdict()
    student = inputs.logits if isinstance(inputs, Logits) else inputs.weight
    for name, value in tensors.items():
        if name.startswith("teacher_") and isinstance(value, Tensor):
            tensors[name] = value = _as_teacher(name, value, student, group)
        if not isinstance(value, DTensor):
            continue
        if name in _LOGITS:
            _refuse_split_rows(name, value)
            tensors[name] = _slice(name, value, group, has_own_rows=False)
        elif name in _PARAMETERS:
            _refuse_guessing(name, value, group, sharding)
            dtype = _fsdp_dtype(tensors[_PARAMETERS[name]]) if sharding == "data" else None
            tensors[name] = _slice(name, value, group, has_own_rows=sharding == "data", dtype=dtype)
        else:  # hidden states and targets, of which every rank needs all
            tensors[name] = value.full_tensor()
    return inputs._replace(**tensors)


def _class_axis(name: str, tensor: Tensor) -> int:
    return tensor.dim() - 1 if name in _LOGITS else 0


def _splitting_classes(name: str, tensor: Any) -> "dist.ProcessGroup | None":
    if not isinstance(tensor, DTensor):
        return None
    mesh = tensor.device_mesh
    if name == "weight" and sum(size > 1 for size in mesh.shape) > 1:
        raise ValueError(
            f'sharding="vocab" does not say which dimension of {mesh} splits the vocabulary. For FSDP2 over tensor '
            'parallelism, pass sharding="data" and the tensor-parallel dimension\'s mesh.get_group() as vocab_group'
        )
    splitting = [dim for dim, placement in enumerate(tensor.placements) if _splits(placement, name, tensor)]
    if not splitting:
        return None
    return mesh.get_group(max(splitting, key=mesh.size))


def _splits(placement: Placement, name: str, tensor: Tensor) -> bool:
    return isinstance(placement, Shard) and placement.dim % tensor.dim() == _class_axis(name, tensor)


def _as_teacher(name: str, teacher: Tensor, student: Any, group: "dist.ProcessGroup | None") -> Tensor:
    """Detached. Beside a student that is split, a plain teacher with all the classes is cut up in the same way."""
    teacher = teacher.detach()
    if group is None or name in _OF_ROWS or isinstance(teacher, DTensor) or not isinstance(student, DTensor):
        return teacher
    axis = _class_axis(name, student)
    if teacher.dim() <= axis or teacher.shape[axis] != student.shape[axis]:
        return teacher
    return DTensor.from_local(teacher, student.device_mesh, [Replicate()] * student.device_mesh.ndim)


def _refuse_split_rows(name: str, logits: DTensor) -> None:
    for placement in logits.placements:
        if isinstance(placement, Shard) and not _splits(placement, name, logits):
            raise ValueError(
                f"{name} is a DTensor split along dimension {placement.dim}, which is not the classes. "
                f"For the loss of this rank's rows, pass {name}.to_local() and those rows' targets"
            )


def _refuse_guessing(name: str, parameter: DTensor, group: "dist.ProcessGroup | None", sharding: str | None) -> None:
    """Shard(0) looks the same under FSDP2 and tensor parallelism, and each one's gradient is wrong for the other."""
    mesh = parameter.device_mesh
    has_other_ranks = any(mesh.size(dim) > 1 and not _is_group(mesh, dim, group) for dim in range(mesh.ndim))
    if has_other_ranks and sharding is None:
        raise TypeError(
            f"{name} is a DTensor, which does not say how the ranks share the work. "
            'If each rank has its own rows, as under FSDP2, pass sharding="data". '
            'If all have the same rows, as under tensor parallelism, pass sharding="vocab"'
        )


def _fsdp_dtype(hidden: Any) -> torch.dtype | None:
    """FSDP2 keeps float32 shards of a model that computes in half precision, and casts them before it gathers."""
    if not isinstance(hidden, Tensor) or not hidden.is_floating_point():
        return None
    return None if torch.is_autocast_enabled(hidden.device.type) else hidden.dtype


def _slice(
    name: str, tensor: DTensor, group: "dist.ProcessGroup | None", has_own_rows: bool, dtype: torch.dtype | None = None
) -> Tensor:
    """It is gathered in `dtype`, if there is one. Its gradient is averaged in its own."""
    mesh = tensor.device_mesh
    is_vocab = [_is_group(mesh, dim, group) for dim in range(mesh.ndim)]
    if group is not None and group.size() > 1 and not any(is_vocab):
        raise ValueError(
            f"the vocabulary is split over ranks {dist.get_process_group_ranks(group)}, but {name} is a DTensor on "
            f"{mesh}, which has no dimension of those ranks in that order"
        )
    classes = Shard(_class_axis(name, tensor))
    elsewhere = Partial("avg") if has_own_rows else Replicate()
    placements = [classes if is_it else Replicate() for is_it in is_vocab]
    placed = tensor.redistribute(placements=placements, forward_dtype=dtype, backward_dtype=tensor.dtype)
    local = placed.to_local(grad_placements=[classes if is_it else elsewhere for is_it in is_vocab])
    return local.view_as(local)  # a gather's result is lazy until an operator reads it


def _is_group(mesh: DeviceMesh, dim: int, group: "dist.ProcessGroup | None") -> bool:
    if group is None:
        return False
    return dist.get_process_group_ranks(mesh.get_group(dim)) == dist.get_process_group_ranks(group)
