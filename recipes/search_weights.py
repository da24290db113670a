"""Chooses the main weight of each method in multi30k-methods.toml.

Each method gets a few short runs from the stage `pretrained`, which must have been trained. The best has the highest
validation BLEU over all twelve directions.
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import mnmt
from mnmt.training import journal


class Search(NamedTuple):
    key: str  # of the stage
    values: tuple[float, ...]


SEARCHES = {
    "augmented": Search("alpha", (0.25, 0.5, 1)),
    "bridge": Search("alpha", (0, 0.25, 1)),
    "back_translation": Search("back_translation.share", (0.25, 0.5, 0.75)),
    "crossconst": Search("alpha", (0.1, 0.25, 0.6)),
    "sr_alignment": Search("terms.alignment", (0.3, 1, 3, 10)),
    "kl_softmax": Search("alpha", (0.1, 0.25, 1, 4)),
    "contrastive": Search("terms.contrastive", (0.1, 0.3, 1, 3)),
    "dae": Search("denoising", (0.1, 0.25, 0.5)),
    "ot_at": Search("terms.transport", (0.04, 0.13, 0.4, 1.2)),
    "mrasp": Search("substitution.probability", (0.15, 0.4, 0.9)),
}


def try_value(method: str, value: float, arguments: argparse.Namespace) -> dict[str, float]:
    """The last validation of a short run, which becomes a stage of its own beside `pretrained`."""
    own = {SEARCHES[method].key: value, "updates": arguments.updates, "warmup": 20, "validation.sentences": 250}
    shared = [f"data.folder={arguments.data}", *arguments.set]
    overrides = [f"stages.{method}.{key}={setting}" for key, setting in own.items()]
    recipe = mnmt.load_recipe("multi30k-methods", shared)
    trial = mnmt.load_recipe("multi30k-methods", [*shared, *overrides]).stages[method]
    name = f"search-{method}-{value:g}".replace(".", "_")
    recipe = recipe.model_copy(update={"stages": {**recipe.stages, name: trial}})
    mnmt.train(recipe, arguments.out, stages=[name])
    return journal.read(arguments.out / name)[-1]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with train.en.gz and the rest")
    parser.add_argument("out", type=Path, help="the run's folder")
    parser.add_argument("--method", action="append", choices=list(SEARCHES), help="search for this one alone")
    parser.add_argument("--updates", type=int, default=200, help="of each run")
    parser.add_argument("--set", action="append", default=[], help="key=value, as for mnmt train")
    arguments = parser.parse_args()
    print("| Stage | Key | Value: supervised and zero-shot BLEU | Best |\n| --- | --- | --- | --: |")
    for method in arguments.method or SEARCHES:
        scores = {value: try_value(method, value, arguments) for value in SEARCHES[method].values}
        cells = [f"{value:g}: {s['bleu/supervised']:.1f}, {s['bleu/zero_shot']:.1f}" for value, s in scores.items()]
        best = max(scores, key=lambda value: scores[value]["bleu"])
        print(f"| `{method}` | `{SEARCHES[method].key}` | {'; '.join(cells)} | {best:g} |", flush=True)
