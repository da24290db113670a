"""Builds one contender of bench_nllb.py, times its updates, and prints what it measured as JSON.

python nllb_turn.py CONTENDER LAYERS VOCABULARY STAGE_AS_JSON
"""

import json
import sys

from measure import DEVICE, OURS, Contender, process_peak_bytes, seconds
from mnmt.training.stage import Stage
from translation import make_network, make_peer, nllb
from updates import PeerTraining, Training

name = sys.argv[1]
size = nllb(layers=int(sys.argv[2]), vocab=int(sys.argv[3]))
stage = Stage.model_validate_json(sys.argv[4])
training = Training(make_network(size), size, stage) if name == OURS else PeerTraining(make_peer(size), size, stage)

if DEVICE == "cuda":
    training.run(200)  # compiles, and captures the shapes
    updates = 20
else:
    training.start_batches(32)  # enough to give Adam its state
    training.run(1)
    training.start_batches(stage.batch_tokens)
    updates = 1

taken = seconds(Contender(lambda: training.run(updates)))
print(json.dumps({"seconds": taken / updates, "peak": process_peak_bytes()}))
