"""A CrossConST update at NLLB-600M's size, beside transformers with the textbook loss.

The two do not fit in memory together, so each turn is a new process.
"""

import json
import statistics
import subprocess
import sys
from pathlib import Path

from measure import DEVICE, OURS

VOCABULARY = 256_206


def test_update(race, shrink, request):
    layers = request.config.getoption("--layers")
    vocab = shrink(VOCABULARY)
    batch_tokens = shrink(4096 if DEVICE == "cuda" else 1024)
    turns = {OURS: [], "transformers": []}

    def one_round():
        for name, taken in turns.items():
            script = Path(__file__).with_name("nllb_turn.py")
            output = subprocess.check_output([sys.executable, script, name, *map(str, (layers, vocab, batch_tokens))])
            taken.append(json.loads(output.splitlines()[-1]))

    race.benchmark.pedantic(one_round, rounds=race.rounds)
    times = {name: [turn["seconds"] for turn in taken] for name, taken in turns.items()}
    medians = {name: statistics.median(values) for name, values in times.items()}
    race.benchmark.extra_info.update(
        table="One CrossConST update",
        case=f"{layers} + {layers} layers, {vocab:,} pieces, {turns[OURS][0]['dtype']}, {batch_tokens} tokens",
        seconds=medians,
        spread=(max(times[OURS]) - min(times[OURS])) / medians[OURS],
        peaks={name: max(turn["peak"] for turn in taken) for name, taken in turns.items()},
        peak_of="of the whole process",
    )
