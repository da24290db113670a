"""The approximate search's recall and CPU time, for an index of a million rows, on one thread.

    python bench/mine_recall.py MODEL MULTI30K_FOLDER

Multi30k has only 29,000 captions, so a row here is the sum of the embeddings of two German captions that are drawn
at random. Such rows keep the encoder's anisotropy, and each shares a caption with over a hundred others. A query is
the sum for the same two captions in English. Only that direction is searched.
"""

import argparse
import tempfile
import time
from pathlib import Path

import torch

from mnmt.data.text import read_lines
from mnmt.mining import Approximate, two_way_top_k
from mnmt.mining.embedding.encoders import load_encoder
from mnmt.mining.options import DEFAULT_BUDGET
from mnmt.mining.search.approximate import Indexed
from mnmt.mining.search.job import Job, Y
from mnmt.mining.vectors.rows import Rows
from mnmt_kernels.mining.keys import NO_KEY, scores_of

CPU = torch.device("cpu")
K = 4
QUERIES = 2000


def make_rows(model: str, multi30k: Path, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The German rows and the English queries."""
    encoder = load_encoder(model, CPU, "auto", "mean", tag=None)
    german = list(read_lines(multi30k / "train.de.gz"))
    english = list(read_lines(multi30k / "train.en.gz"))
    captions = torch.randint(len(german), (count, 2), generator=torch.Generator().manual_seed(0))
    embeddings = torch.from_numpy(encoder.embed(german, "de"))
    rows = torch.cat([embeddings[part].sum(1).half() for part in captions.split(4096)])
    translations = [english[caption] for caption in captions[:QUERIES].flatten().tolist()]
    queries = torch.from_numpy(encoder.embed(translations, "en")).view(QUERIES, 2, -1).sum(1)
    return rows, queries


def search(rows: torch.Tensor, queries: torch.Tensor, probes: int, folder: Path) -> tuple[torch.Tensor, float, float]:
    """The queries' cosines, then the seconds that getting the index took, and those of the queries."""
    best = (torch.full((len(rows), K), NO_KEY), torch.full((len(queries), K), NO_KEY))
    job = Job(rows=(Rows(rows), Rows(queries)), best=best, device=CPU, budget=DEFAULT_BUDGET)
    method = Indexed(job, Approximate(probes=probes), folder)
    start = time.process_time()
    index = method._index_of(job.rows[0])
    indexed = time.process_time()
    method._index_of = lambda _: index  # so that the task's time is that of its queries
    for _ in method.run(blocks=(1, 1), task=0):
        pass
    return scores_of(best[Y]), indexed - start, time.process_time() - indexed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("multi30k", type=Path)
    parser.add_argument("--rows", type=int, default=1_000_000)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    rows, queries = make_rows(arguments.model, arguments.multi30k, arguments.rows)
    exact, _ = two_way_top_k(queries, rows, K, device=CPU)
    print(f"{len(rows):,} rows of {rows.shape[1]} dimensions, {QUERIES:,} queries", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for probes in (64, 256):  # the second finds the index that the first has kept
            cosines, index_seconds, query_seconds = search(rows, queries, probes, Path(folder))
            # By cosine, since a duplicate is as good as the row that it repeats.
            neighbours = (cosines >= exact.cosine[:, -1:]).float().mean()
            nearest = (cosines[:, 0] == exact.cosine[:, 0]).float().mean()
            print(
                f"{probes} probes: {neighbours:.1%} of the {K} neighbours, {nearest:.1%} of the nearest; "
                f"index {index_seconds:.1f} s, {1e6 * query_seconds / QUERIES:.0f} µs a query",
                flush=True,
            )


if __name__ == "__main__":
    main()
