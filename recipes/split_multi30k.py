"""Makes the text for criss-multi30k.toml.

500 captions are the English-German seed, and 500 others the English-French one. The other 28,000 are cut into thirds,
and each language gets two of them, shuffled. So half of a language's sentences have a translation in any other.
The gold.* files hold those pairs, for scoring only.
"""

import argparse
import gzip
import itertools
import random
import shutil
from pathlib import Path

LANGUAGES, SEED_PAIRS = ("en", "de", "fr"), 500


def split(source: Path, out: Path) -> None:
    text = {}
    for language in LANGUAGES:
        with gzip.open(source / f"train.{language}.gz", "rt", encoding="utf-8", newline="\n") as file:
            text[language] = [" ".join(line.split()) for line in file]
        out.mkdir(parents=True, exist_ok=True)
        for name in ("val", "test_2016_flickr"):
            shutil.copyfile(source / f"{name}.{language}.gz", out / f"{name}.{language}.gz")

    if min(map(len, text.values())) < 2 * SEED_PAIRS + 6 or len(set(map(len, text.values()))) > 1:
        raise OSError(f"{source} needs as many training lines in each language, and over {2 * SEED_PAIRS + 5:,}")

    def write(name: str, languages: tuple[str, ...], rows: list[int]) -> None:
        lines = ("\t".join(text[language][row] for language in languages) + "\n" for row in rows)
        (out / name).write_text("".join(lines), encoding="utf-8")

    rng = random.Random(0)
    rows = rng.sample(range(len(text["en"])), len(text["en"]))
    write("seed.en-de.tsv", ("en", "de"), rows[:SEED_PAIRS])
    write("seed.en-fr.tsv", ("en", "fr"), rows[SEED_PAIRS : 2 * SEED_PAIRS])
    thirds = {pair: rows[2 * SEED_PAIRS + i :: 3] for i, pair in enumerate(itertools.combinations(LANGUAGES, 2))}
    for pair, shared in thirds.items():
        write(f"gold.{'-'.join(pair)}.tsv", pair, shared)
    for language in LANGUAGES:
        own = [row for pair, shared in thirds.items() if language in pair for row in shared]
        write(f"mono.{language}", (language,), rng.sample(own, len(own)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("multi30k", type=Path, help="the folder with train.en.gz and the rest")
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    try:
        split(arguments.multi30k, arguments.out)
    except OSError as error:
        parser.error(str(error))
    print(f"The text is in {arguments.out}")
