"""BLEU against minutes of training, for mnmt and Eole, with a model of one size on the text of the multi30k recipe.

    python -m venv build/eole && build/eole/bin/pip install eole==0.6.4
    python bench/time_to_bleu.py MULTI30K_FOLDER --eole-python build/eole/bin/python

Each point is a whole training run, in a process of its own on one thread. Its time is that process's CPU time, with
start-up and validation, and includes learning the vocabulary. Its BLEU is the mean over the supervised directions of
the test set, with a beam of 5, and `mnmt evaluate` scores both sides. Decoding the test set is not timed.

Finished points are kept in --points, so the same command again resumes. Remove that file to measure anew.
"""

import argparse
import collections
import dataclasses
import itertools
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

import mnmt
from mnmt.data.corpus import find_bitexts
from mnmt.data.prepared import PreparedData
from mnmt.data.text import read_lines, write_lines
from mnmt.support import storage
from mnmt.support.tables import Table

STAGE = "pretrained"  # the recipe's plain cross-entropy
BEAM = 5
UPDATES = {"mnmt": [400, 800, 1600, 2000], "Eole": [720, 1750, 4800]}
ONE_THREAD = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}

# These and the rotary positions were chosen by validation loss, in ten runs of about a minute. They tried rates from
# 2e-3 to 8e-3, warm-ups of 20% to 40%, batches of 560 and 1024 tokens, three initialisations, weight decay, sinusoids
# and pure bf16. float32 was slower. Eole has no linear decay, and on a CPU no fused Adam or attention. The batch's
# growth and the warm-up's limit of 400 updates act only in longer runs, and were not searched, nor was torch.compile.
EOLE_TRAINING = {
    "compute_dtype": "bf16",
    "use_amp": True,
    "optim": "adamw",
    "adam_beta2": 0.98,
    "weight_decay": 0.1,
    "learning_rate": 3e-3,
    "decay_method": "cosine",
    "max_grad_norm": 1.0,
    "param_init_method": "normal",
    "param_init": 0.05,
    "batch_type": "tokens",
    "batch_size": 1024,
    "batch_size_multiple": 8,
    "accum_count": [1, 2, 3],
    "accum_steps": [0, 1000, 3000],
    "bucket_size": 32_000,
    "normalization": "tokens",
    "label_smoothing": 0.1,
    "dropout": [0.0],
    "attention_dropout": [0.0],
    "num_workers": 0,
    "log_attention_entropy": False,
    "valid_batch_size": 1024,
}
EOLE_VALID_PAIRS = 1500
EOLE_ENVIRONMENT = {  # these save Eole time, and cost it several GB of memory
    "MALLOC_MMAP_MAX_": "0",  # with the next, glibc keeps freed tensors' pages
    "MALLOC_TRIM_THRESHOLD_": str(1 << 32),
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "65536",  # with the next, each shape's product is compiled only once
    "LRU_CACHE_CAPACITY": "65536",
}


@dataclasses.dataclass(frozen=True)
class Point:
    side: str
    model: str  # its sizes
    updates: int
    minutes: float
    bleu: float


def cpu_minutes(command: Sequence[object], log: Path, environment: dict[str, str] | None = None) -> float:
    """Runs a command on one thread, and gives its user and system time."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    with log.open("wb") as output:
        variables = os.environ | ONE_THREAD | (environment or {})
        done = subprocess.run(list(map(str, command)), env=variables, stdout=output, stderr=output, check=False)
    if done.returncode:
        sys.exit(f"{' '.join(done.args)} failed:\n{log.read_text(encoding='utf-8')[-3000:]}")
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return (after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime) / 60


def spelt(pieces: Iterable[int]) -> str:
    """Eole's words are the numbers of mnmt's pieces, so it spends no time on splitting text."""
    return " ".join(map(str, pieces))


class Run:
    """One point's work, in a folder of its own."""

    def __init__(self, recipe: str, text: Path, updates: int, folder: Path) -> None:
        self.recipe = recipe
        self.text = text
        self.updates = updates
        self.folder = folder

    def in_mnmt(self) -> tuple[float, float]:
        """Its minutes and its BLEU."""
        length = f"stages.{STAGE}.updates={self.updates}"
        return self._mnmt("train", "--stage", STAGE, "--set", length), self._bleu(self.folder / "run" / STAGE)

    def in_eole(self, python: Path) -> tuple[float, float]:
        """Its minutes and its BLEU. `mnmt prepare` makes the vocabulary and cleans the text, as it does for mnmt."""
        minutes = self._mnmt("prepare")
        data = PreparedData(self.folder / "run" / "data")
        self._write_for_eole(data)
        minutes += self._eole(python, "train", self._eole_training())
        self._translate_with_eole(python, data)
        return minutes, self._bleu(self.folder / "eole.{pair}")

    def _mnmt(self, command: str, *options: str) -> float:
        where = ["--data", self.text, "--out", self.folder / "run"]
        return cpu_minutes([sys.executable, "-m", "mnmt", command, self.recipe, *where, *options], self.folder / "log")

    def _eole(self, python: Path, command: str, settings: dict[str, Any]) -> float:
        file = self.folder / f"{command}.yaml"
        file.write_text(json.dumps(settings, default=str), encoding="utf-8")
        arguments = [python, "-m", "eole.bin.main", command, "--config", file]
        return cpu_minutes(arguments, self.folder / f"{command}.log", EOLE_ENVIRONMENT)

    def _bleu(self, system: Path) -> float:
        evaluation = mnmt.evaluate(system, recipe=self.recipe, data=self.text, directions="supervised", beam=BEAM)
        return evaluation.result("supervised").bleu.mean

    def _write_for_eole(self, data: PreparedData) -> None:
        """The pairs are shuffled here, since Eole reads a file in its order."""
        counts: collections.Counter[str] = collections.Counter()
        for split in ("train", "valid"):
            pairs = []
            for stream in data.streams(split):
                tag = data.vocabulary.tag(stream.target)
                for source, target in map(stream.pair, range(len(stream))):
                    pairs.append((spelt([tag, *source.tolist()]), spelt(target.tolist())))
            random.Random(0).shuffle(pairs)
            if split == "valid":
                del pairs[EOLE_VALID_PAIRS:]
            for side, lines in zip(("source", "target"), zip(*pairs, strict=True), strict=True):
                write_lines(self.folder / f"{split}.{side}", lines, "utf-8")
                if split == "train":
                    counts.update(" ".join(lines).split())
        write_lines(self.folder / "vocabulary", (f"{word}\t{count}" for word, count in counts.most_common()), "utf-8")

    def _eole_training(self) -> dict[str, Any]:
        size = mnmt.load_recipe(self.recipe).model
        files = {
            split: {"path_src": self.folder / f"{split}.source", "path_tgt": self.folder / f"{split}.target"}
            for split in ("train", "valid")
        }
        model = {
            "architecture": "transformer",
            "hidden_size": size.width,
            "heads": size.heads,
            "transformer_ff": size.ffn,
            "encoder": {"layers": size.encoder_layers},
            "decoder": {"layers": size.decoder_layers},
            "embeddings": {"word_vec_size": size.width, "position_encoding_type": "Rotary", "normalize": True},
            "rope_config": {"rotary_interleave": False},
            "share_embeddings": True,
            "share_decoder_embeddings": True,
            "generator_bias": False,
        }
        training = EOLE_TRAINING | {
            "model_path": self.folder / "eole",
            "train_steps": self.updates,
            "warmup_steps": min(round(0.3 * self.updates), 400),
            "valid_steps": self.updates,
            "save_checkpoint_steps": self.updates,
        }
        vocabulary = {"src_vocab": self.folder / "vocabulary", "share_vocab": True}
        return {"seed": 1, "data": files, **vocabulary, "model": model, "training": training, "report_every": 100}

    def _translate_with_eole(self, python: Path, data: PreparedData) -> None:
        """Writes a file for each trained direction. They are decoded together, to start Eole only once."""
        trained = {stream.direction for stream in data.streams("train")}
        sources = {}
        for bitext in find_bitexts(mnmt.load_recipe(self.recipe).data.test, self.text):
            text = dict(zip(bitext.languages, zip(*bitext, strict=True), strict=True))
            for source, target in itertools.permutations(bitext.languages):
                if f"{source}-{target}" in trained:
                    tag = data.vocabulary.tag(target)
                    sources[f"{source}-{target}"] = [spelt([tag, *ids]) for ids in data.vocabulary.encode(text[source])]
        files = {"src": self.folder / "test.source", "output": self.folder / "test.output"}
        write_lines(files["src"], itertools.chain(*sources.values()), "utf-8")
        search = {"beam_size": BEAM, "ban_unk_token": True, "max_length": 96, "max_length_ratio": 3}
        batches = {"batch_type": "sents", "batch_size": 64}
        self._eole(python, "predict", {"model_path": self.folder / "eole", **files, **search, **batches})
        output = (data.vocabulary.decode(list(map(int, line.split()))) for line in read_lines(files["output"]))
        for direction, lines in sources.items():
            write_lines(self.folder / f"eole.{direction}", itertools.islice(output, len(lines)), "utf-8")


def minutes_to_reach(bleu: float, points: Sequence[Point]) -> str:
    """Between the two runs around it, as if what BLEU lacks fell with the root of the time. Never extrapolated."""
    if points[0].bleu >= bleu:
        return f"at most {points[0].minutes:.1f}"
    for below, above in itertools.pairwise(points):
        if above.bleu >= bleu:
            share = (bleu - below.bleu) / (above.bleu - below.bleu)
            return f"{((1 - share) * below.minutes**-0.5 + share * above.minutes**-0.5) ** -2:.1f}"
    return f"over {points[-1].minutes:.1f}"


def table(lines: dict[str, list[Point]], bleu: float) -> str:
    rows = []
    for side, points in lines.items():
        runs = ", ".join(f"{point.bleu:.1f} in {point.minutes:.1f}" for point in points)
        rows.append([side, minutes_to_reach(bleu, points), runs])
    return Table("", ["Trainer", f"Minutes to {bleu:.1f} BLEU", "Each run's BLEU and minutes"], rows).markdown()


def plot(lines: dict[str, list[Point]]) -> Figure:
    figure = Figure(figsize=(6, 3.6), dpi=150, layout="constrained")
    axes = figure.subplots()
    for side, points in lines.items():
        axes.plot([point.minutes for point in points], [point.bleu for point in points], marker="o", label=side)
    axes.set(xlabel="Minutes of one CPU core", ylabel="Test BLEU on Multi30k", xlim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right", frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("multi30k", type=Path, help="its data/task1/raw")
    parser.add_argument("--eole-python", type=Path, help="an interpreter with Eole. Without it, only mnmt is trained")
    for side, updates in UPDATES.items():
        about = f"the updates of each run, by default {' '.join(map(str, updates))}. With none, {side} is not trained"
        parser.add_argument(f"--{side.lower()}", type=int, nargs="*", default=updates, metavar="N", help=about)
    parser.add_argument("--recipe", default="multi30k", help=f"one with a stage called {STAGE}")
    parser.add_argument("--bleu", type=float, default=32.0, help="the table gives the minutes to reach this")
    parser.add_argument("--points", type=Path, default=Path("build/bench/time_to_bleu.json"))
    parser.add_argument("--plot", type=Path, default=Path("docs/speed.png"))
    arguments = parser.parse_args()

    size = mnmt.load_recipe(arguments.recipe).model
    model = (
        f"width {size.width}, {size.heads} heads, ffn {size.ffn}, {size.encoder_layers}+{size.decoder_layers} layers"
    )
    points = [Point(**each) for each in json.loads(arguments.points.read_bytes())] if arguments.points.exists() else []
    wanted = {"mnmt": arguments.mnmt, "Eole": arguments.eole if arguments.eole_python else []}
    for side, lengths in wanted.items():
        for updates in lengths:
            if any((point.side, point.model, point.updates) == (side, model, updates) for point in points):
                continue
            with tempfile.TemporaryDirectory() as folder:
                run = Run(arguments.recipe, arguments.multi30k, updates, Path(folder))
                minutes, bleu = run.in_mnmt() if side == "mnmt" else run.in_eole(arguments.eole_python)
            points.append(Point(side, model, updates, minutes, bleu))
            with storage.replacing(arguments.points) as partial:
                partial.write_text(json.dumps(list(map(dataclasses.asdict, points)), indent=1), encoding="utf-8")
            print(f"{side}, {updates} updates: {bleu:.2f} BLEU in {minutes:.2f} minutes", flush=True)

    comparable = sorted((point for point in points if point.model == model), key=lambda point: point.updates)
    lines = {side: own for side in UPDATES if (own := [point for point in comparable if point.side == side])}
    if not lines:
        sys.exit(f"{arguments.points} has no point for a model of {model}")
    with storage.replacing(arguments.plot) as partial:
        plot(lines).savefig(partial, format="png")
    print(table(lines, arguments.bleu), f"The model has {model}. The plot is in {arguments.plot}", sep="\n")


if __name__ == "__main__":
    main()
