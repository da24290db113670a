"""A CrossConST update at NLLB-600M's size, beside transformers with the textbook loss.

The two do not fit in memory together, so each turn is a new process.
"""

import json
import statistics
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from measure import DEVICE, OURS
from mnmt.model.transformer import Transformer
from mnmt.support.devices import choose_device, choose_dtype
from mnmt.support.world import World
from mnmt.training import capacity
from mnmt.training.chosen import Methods
from mnmt.training.footprint import Job, footprint
from mnmt.training.stage import Stage
from mnmt.training.update import Updater
from translation import MAX_LENGTH, nllb
from updates import CROSSCONST


@pytest.mark.parametrize(("precision", "recompute"), [("fp32", False), ("fp32", True), ("auto", False)])
def test_update(race, shrink, request, precision, recompute):
    layers = request.config.getoption("--layers")
    size = nllb(layers, vocab=shrink(nllb().vocab))
    batch_tokens = shrink(4096 if DEVICE == "cuda" else 1024)
    stage = Stage(**CROSSCONST, batch_tokens=batch_tokens, precision=precision, recompute=recompute)
    dtype = choose_dtype(precision, choose_device())
    if precision == "auto" and dtype == torch.float32:
        pytest.skip("this chip has no half precision")
    turns = {OURS: [], "transformers": []}

    def one_round():
        for name, taken in turns.items():
            script = Path(__file__).with_name("nllb_turn.py")
            arguments = [name, str(layers), str(size.vocab), stage.model_dump_json(exclude_unset=True)]
            output = subprocess.check_output([sys.executable, script, *arguments])
            taken.append(json.loads(output.splitlines()[-1]))

    race.benchmark.pedantic(one_round, rounds=race.rounds)
    times = {name: [turn["seconds"] for turn in taken] for name, taken in turns.items()}
    medians = {name: statistics.median(values) for name, values in times.items()}
    job = Job(size.settings, size.vocab, stage, Methods(stage).passes, dtype)
    race.benchmark.extra_info.update(
        table=f"One CrossConST update of {layers} + {layers} layers, {size.vocab:,} pieces and {batch_tokens} tokens",
        case=f"{str(dtype)[6:]}{', recomputing' * recompute}",
        seconds=medians,
        spread=(max(times[OURS]) - min(times[OURS])) / medians[OURS],
        peaks={name: max(turn["peak"] for turn in taken) for name, taken in turns.items()},
        sizes={"mnmt's estimate": footprint(job, capacity.machine_of(World(choose_device()))).total},
        peak_of="of the whole process",
    )


@pytest.mark.parametrize("optimizer", ["torch", "muon"])
def test_shared_state(race, shrink, request, optimizer):
    size = nllb(request.config.getoption("--layers"), vocab=shrink(nllb().vocab))

    def state(rank, ranks):
        with torch.device("meta"):
            network = Transformer(size.settings, size.vocab, MAX_LENGTH)
        network.to_empty(device=DEVICE)  # its values do not matter
        world = World(network.device, rank, ranks)
        ours = Updater(network, Stage(optimizer=optimizer), torch.float32, world=world).optimizer
        return sum(each.nbytes for kind in (ours.muon.momenta, *ours.adam.moments.values()) for each in kind)

    alone, most = state(0, 1), max(state(0, 2), state(1, 2))
    counts = {"One rank, MiB": alone // 2**20, "The most on either of two ranks": f"{most / alone:.1%}"}
    race.counts("The optimizer's state", "Muon" if optimizer == "muon" else "Adam", counts)
