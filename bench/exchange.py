"""Times what the exchange between ranks adds to a CrossConST update of Transformer-base.

torchrun --nproc-per-node 2 bench/exchange.py
"""

import contextlib
import statistics

from measure import DEVICE, Contender, seconds
from mnmt.support.world import World, join
from mnmt.training.stage import Stage
from translation import SIZES, make_network
from updates import CROSSCONST, Training

ROUNDS = 5
SIZE = SIZES["Transformer-base"]
STAGE = Stage(**CROSSCONST, batch_tokens=4096 if DEVICE == "cuda" else 1024)

with join("auto") as world:
    alone = World(world.device)
    shared, whole = (Training(make_network(SIZE), SIZE, STAGE, each) for each in (world, alone))
    batches = whole.feed.next_update()

    def with_one_all_reduce() -> None:
        whole.updater.accumulate(batches, alone)
        world.add_up(whole.updater.weights.gradient)
        whole.updater.step(alone)

    contenders = {
        "no exchange": lambda: whole.updater.update(batches, alone),
        "mnmt": lambda: shared.updater.update(batches, world),
        "mnmt, sending only after the backward": lambda: shared.updater.update(batches, world, contextlib.nullcontext),
        "one all-reduce after the backward": with_one_all_reduce,
    }
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(1 + ROUNDS):
        for name, run in contenders.items():
            times[name].append(seconds(Contender(run, prepare=lambda: world.largest(0))))
    if world.leads:
        for name, (_, *warm) in times.items():
            print(f"{name}: {statistics.median(warm) * 1e3:.0f} ms")
