"""Builds one contender of bench_nllb.py, times its updates, and prints what it measured as JSON.

python nllb_turn.py CONTENDER LAYERS VOCABULARY BATCH_TOKENS
"""

import json
import sys

from measure import DEVICE, OURS, Contender, process_peak_bytes, seconds
from mnmt.model.transformer import ModelSettings
from mnmt.training.stage import Stage
from translation import Size, make_network, make_peer
from updates import CROSSCONST, PeerTraining, Training

name = sys.argv[1]
layers, vocab, batch_tokens = map(int, sys.argv[2:])
settings = ModelSettings(width=1024, heads=16, ffn=4096, encoder_layers=layers, decoder_layers=layers)
size = Size(settings, vocab, mean_length=24)
stage = Stage(**CROSSCONST, batch_tokens=batch_tokens)
training = Training(make_network(size), size, stage) if name == OURS else PeerTraining(make_peer(size), size, stage)

if DEVICE == "cuda":
    training.run(200)  # compiles, and captures the shapes
    updates = 20
else:
    training.start_batches(32)  # enough to give Adam its state
    training.run(1)
    training.start_batches(batch_tokens)
    updates = 1

taken = seconds(Contender(lambda: training.run(updates)))
print(json.dumps({"seconds": taken / updates, "peak": process_peak_bytes(), "dtype": str(training.dtype)[6:]}))
