"""The training update: its speed against transformers, and what it asks of a GPU."""

import collections
import itertools

import numpy as np
import pytest
import torch

import mnmt
from counting import HostReads, Operators
from measure import DEVICE, OURS, Contender
from mnmt.data.batching import Position
from mnmt.data.prepared import PreparedData
from mnmt.model import attention
from mnmt.model.folder import Card, Model
from mnmt.support.world import World
from mnmt.training.chosen import Methods
from mnmt.training.feed import Feed
from mnmt.training.stage import Stage
from translation import SIZES, make_models, make_network
from updates import CROSSCONST, PeerTraining, Training, drawn_from, pairs_of_each_batch


@pytest.mark.parametrize("name", SIZES)
def test_against_transformers(race, shrink, name):
    size = SIZES[name]
    small = size.settings.width < 512
    batch_tokens = shrink(4096 if DEVICE == "cuda" else 2048 if small else 1024)
    count = 20 if DEVICE == "cuda" else 8 if small else 1
    stage = Stage(**CROSSCONST, batch_tokens=batch_tokens)
    network, model = make_models(size)
    ours = Training(network, size, stage)

    theirs = PeerTraining(model, size, stage)
    contenders = {OURS: Contender(lambda: ours.run(count)), "transformers": Contender(lambda: theirs.run(count))}
    notes = {}
    if DEVICE == "cuda":
        eager = Training(make_network(size), size, stage.model_copy(update={"plain": ["graphs"]}))
        contenders["mnmt without graphs"] = Contender(lambda: eager.run(count))
        ours.run(10 * count)  # to capture its shapes
        notes = {"The card's busy share": f"{ours.busy_share(count):.0%}"}
        assert ours.updater.graphs.recorder is not None, "a capture failed"
    sample = itertools.islice(pairs_of_each_batch(size, batch_tokens), 100)
    tokens = count * np.mean([sum(len(y) + 1 for _, y in pairs) for pairs in sample])
    case = f"{name}, {str(ours.dtype)[6:]}, {count} × {batch_tokens} tokens"
    race("CrossConST updates", case, contenders, tokens=tokens, notes=notes)


def test_noise(race, shrink):
    """The smallest model, whose update hides the least."""
    size = SIZES["Multi30k size"]
    stage = Stage(denoising=1.0, batch_tokens=shrink(2048))
    ours, host = (Training(make_network(size), size, stage) for _ in range(2))
    contenders = {
        OURS: Contender(lambda: ours.run(8)),
        "noising and packing alone": Contender(lambda: [host.feed.next_update() for _ in range(8)]),
    }
    race("Denoising updates", f"Multi30k size, {str(ours.dtype)[6:]}, 8 × {stage.batch_tokens} tokens", contenders)


@pytest.mark.parametrize("plain", [[], ["attention"]], ids=["kernels", "v100"])
def test_calls(race, plain, monkeypatch):
    """A CPU makes the same calls as a GPU does without graphs, and no call depends on the size of the batch."""
    monkeypatch.setattr(attention, "_widens", lambda _: False)  # a CPU's own detour, through float32
    size = SIZES["Transformer-base"]
    stage = Stage(**CROSSCONST, batch_tokens=16, precision="fp16", clip=1, plain=[*plain, "graphs"])
    training = Training(make_network(size), size, stage)
    training.run(1)
    (batch,) = training.feed.next_update()
    with HostReads() as reads, Operators() as operators:
        training.updater.update([batch], training.world)
    counts = {"Operator calls": operators.calls.total(), "Casts among them": operators.calls["_to_copy"]}
    case = "with torch's attention, as on a V100" if plain else "with mnmt's attention"
    race.counts("One CrossConST update of Transformer-base in fp16", case, counts | {"Host reads": reads.count})


@pytest.mark.parametrize("longest_unpadded", [128, 0], ids=["kernels", "v100"])
def test_shapes(race, multi30k, tmp_path, longest_unpadded):
    recipe = mnmt.load_recipe("multi30k", [f"data.folder={multi30k}"])
    mnmt.prepare(recipe, tmp_path)
    data = PreparedData(tmp_path / "data")
    card = Card(model=recipe.model, max_length=recipe.data.max_length, directions=[], decoding=recipe.decoding)
    shapes = collections.defaultdict(set)
    rows = filler = 0
    for name, stage in recipe.stages.items():
        feed = Feed(
            drawn_from(data.streams("train"), World(torch.device("cpu")), recipe.seed, recipe.data.temperature),
            Methods(stage),
            Model.new(card, data.vocabulary),
            start=Position(),
            longest_unpadded=longest_unpadded,
        )
        for _ in range(stage.updates):
            (batch,) = feed.next_update()
            (group,) = batch.joint_passes
            shapes[name].add(batch.shape)
            rows += batch.shape.rows
            filler += sum((side.sentences.owners < 0).sum().item() for side in (group.source, group.previous))
    counts = {
        "Most shapes in a stage": max(map(len, shapes.values())),
        "Shapes in all three": len(set().union(*shapes.values())),
        "Filler": f"{filler / rows:.1%}",
    }
    case = "with mnmt's attention" if longest_unpadded else "with torch's attention, as on a V100"
    race.counts("Every batch of the multi30k recipe", case, counts)
