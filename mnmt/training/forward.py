"""Takes a batch's passes through the network, and hands their states to its objective."""

from collections.abc import Mapping

import torch
from torch import Tensor

from mnmt.model.transformer import Transformer, as_constants
from mnmt.training.batch import Batch, JointPasses
from mnmt.training.passes import IGNORED, OutputLayer, Pass, Result, States
from mnmt.training.stage import Stage
from mnmt.training.teacher import Teacher


def output_layer(weight: Tensor, bias: Tensor | None, stage: Stage, teacher: Teacher | None = None) -> OutputLayer:
    """The output layer, with the options that the stage gives every loss."""
    options = {
        "bias": bias,
        "label_smoothing": stage.label_smoothing,
        "smoothing": stage.smoothing,
        "ignore_index": IGNORED,
        "drop_ignored": False,  # so that the shapes stay fixed, and the host does not wait
        "reduction": "sum",
        "return_stats": True,
        "backend": "torch" if "loss" in stage.plain else "auto",
    }
    if teacher is None:
        return OutputLayer(weight, options)
    return OutputLayer(weight, options, output_layer(teacher.output_weight, teacher.network.output_bias, stage))


def forward(network: Transformer, output: OutputLayer, batch: Batch, teacher: Teacher | None = None) -> Result:
    """The batch's loss, summed over its target tokens."""
    states: dict[str, States] = {}
    for joint in batch.joint_passes:
        runner = network
        if any(each.by_teacher for each in joint.passes.values()):
            assert teacher is not None
            runner = teacher.network
        states |= states_of(runner, joint, earlier=states)
    return batch.objective.loss(states, output)


def states_of(
    network: Transformer, joint: JointPasses, earlier: Mapping[str, States] | None = None
) -> dict[str, States]:
    """Runs the passes as one batch, and splits the states up again by pass."""
    kind = next(iter(joint.passes.values()))
    with torch.set_grad_enabled(kind.gradient and torch.is_grad_enabled()):
        if kind.memory is None:
            memory = network.encode(joint.source, network.product_dtype)
        else:
            assert earlier is not None
            memory = torch.cat([_borrowed(each, earlier) for each in joint.passes.values()])
        decoded = memory[:0]  # no rows, for passes that only encode
        if joint.previous is not None:
            with as_constants([] if kind.trains_decoder else network.parameters()):
                decoded = network.decode(joint.previous, memory, joint.source)

    layout = joint.source.sentences
    sentences = len(layout.spans) // len(joint.passes)  # of each pass
    encoders = _split(memory, joint.source_rows)
    owners = _split(layout.owners, joint.source_rows)
    decoders = _split(decoded, joint.target_rows)
    targets = _split(joint.target, joint.target_rows)
    return {
        name: States(
            encoder=encoders[i],
            sentence=owners[i] - i * sentences,  # each pass numbers its own from 0
            most_sentences=sentences,
            decoder=decoders[i],
            target=targets[i],
        )
        for i, name in enumerate(joint.passes)
    }


def _borrowed(borrower: Pass, earlier: Mapping[str, States]) -> Tensor:
    """Both passes have the same sources, and so the same rows."""
    assert borrower.memory is not None
    memory = earlier[borrower.memory].encoder
    return memory.detach() if borrower.detach_memory else memory


def _split(rows: Tensor, sizes: tuple[int, ...]) -> list[Tensor]:
    """The backward of a split copies, even where there is one part."""
    return [rows] if len(sizes) == 1 else list(rows.split_with_sizes(sizes))
