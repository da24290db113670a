"""Mines two .npy files of embeddings with mnmt and with plain faiss, and compares the pairs and the times."""

import argparse
import time

import faiss
import numpy as np

from mnmt.mining import mine


def mine_with_faiss(x: np.ndarray, y: np.ndarray, k: int = 4) -> dict[tuple[int, int], float]:
    """The ratio margin and `max` retrieval, from one flat search each way."""
    x, y = (rows / np.linalg.norm(rows, axis=1, keepdims=True) for rows in (x, y))
    forward, backward = (faiss.knn(a, b, k, faiss.METRIC_INNER_PRODUCT) for a, b in ((x, y), (y, x)))
    proposals = []
    for (cosines, near), (others, _), way in ((forward, backward, 1), (backward, forward, -1)):
        margins = cosines / ((cosines.mean(1, keepdims=True) + others.mean(1)[near]) / 2)
        best = near[np.arange(len(near)), margins.argmax(1)]
        proposals += zip((-margins.max(1)).tolist(), (pair[::way] for pair in enumerate(best.tolist())), strict=True)
    pairs, sources, targets = {}, set(), set()
    for negated, (i, j) in sorted(proposals):
        if i not in sources and j not in targets:
            pairs[i, j] = -negated
            sources.add(i)
            targets.add(j)
    return pairs


def mine_with_mnmt(x: np.ndarray, y: np.ndarray) -> dict[tuple[int, int], float]:
    pairs = mine(x, y, device="cpu", progress=False)
    return dict(zip(zip(pairs.src.tolist(), pairs.tgt.tolist(), strict=True), pairs.score.tolist(), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs=2)
    x, y = (np.load(path).astype(np.float32) for path in parser.parse_args().files)
    found, times = {}, {mine_with_mnmt: [], mine_with_faiss: []}
    for _ in range(5):
        for miner, seconds in times.items():
            start = time.perf_counter()
            found[miner] = miner(x, y)
            seconds.append(time.perf_counter() - start)
    for miner, seconds in times.items():
        print(f"{miner.__name__}: {len(found[miner])} pairs in {np.median(seconds):.3f} s")
    ours, theirs = found.values()
    gap = max(abs(ours[pair] - theirs[pair]) for pair in ours.keys() & theirs.keys())
    print(f"{len(ours.keys() ^ theirs.keys())} pairs differ, and the others' scores by at most {gap:.1e}")


if __name__ == "__main__":
    main()
