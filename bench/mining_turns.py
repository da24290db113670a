"""Mines two files of embeddings once in each turn, for releases.py.

python mining_turns.py X.npy Y.npy
"""

import sys

import numpy as np
import torch

import mnmt
from mnmt.mining import mine

device = "cuda" if torch.cuda.is_available() else "cpu"
x, y = (torch.from_numpy(np.load(path)).to(device) for path in sys.argv[1:])

while True:
    mine(x, y, progress=False)
    print(mnmt.__file__, flush=True)
    if not sys.stdin.readline():
        break
