"""The peak memory of `mnmt prepare pc32` on a large corpus, which it makes from Multi30k. It needs Linux.

    python bench/prepare_memory.py MULTI30K_FOLDER SCRATCH_FOLDER --pairs 3000000

A vocabulary's memory grows with the number of distinct words, so repeating a small corpus would be no test. Here a
sentence is a random run of Multi30k's words, in which one word in twelve is made up from the halves of two others.
Each of PC32's 33 languages has a cipher of its own, into its own script. Chinese and Japanese have no spaces.
"""

import argparse
import contextlib
import random
import subprocess
import sys
import time
from pathlib import Path

import mnmt
from mnmt.data.text import read_lines, write_lines
from mnmt.support import storage

#: The first of each script's letters that are used. Other languages have Latin ones.
SCRIPTS = dict.fromkeys(["be", "bg", "kk", "mn", "ru", "sr"], "а") | {
    "ar": "ب", "el": "α", "gu": "ક", "he": "א", "hi": "क", "ka": "ა", "ko": "가", "my": "က",
}  # fmt: skip
UNSPACED = ("ja", "zh")
LETTERS = "abcdefghijklmnopqrstuvwxyz"


def running_words(text, language, rng):
    """A text, as the words of another language."""
    if language in UNSPACED:
        words = text.split()
        han = [chr(0x4E00 + i) for i in range(5000)]
        spelling = {word: "".join(rng.choices(han, k=1 + len(word) // 5)) for word in dict.fromkeys(words)}
        return [spelling[word] for word in words]
    first = ord(SCRIPTS.get(language, "a"))
    cipher = dict(zip(map(ord, LETTERS), rng.sample(range(first, first + 26), 26), strict=True))
    return text.translate(cipher).split()


def sentences(words, count, separator, rng):
    """Of 4 to 40 words."""
    for _ in range(count):
        start = rng.randrange(len(words) - 40)
        run = words[start : start + rng.randint(4, 40)]
        for _ in range(round(len(run) / 12)):
            left, right = rng.choices(words, k=2)
            run[rng.randrange(len(run))] = left[: len(left) // 2 + 1] + right[len(right) // 2 :]
        yield separator.join(run)


def write_corpus(multi30k, folder, pairs):
    rng = random.Random(0)
    data = mnmt.load_recipe("pc32").data
    texts = [" ".join(read_lines(multi30k / f"train.{language}.gz")) for language in ("en", "de", "fr", "cs")]
    english = running_words(texts[0], "en", rng)
    for pair in data.train[0].pairs:
        other = pair.removeprefix("en-")
        for language, words in (("en", english), (other, running_words(rng.choice(texts), other, rng))):
            separator = "" if language in UNSPACED else " "
            for split, count in (("train", pairs // len(data.train[0].pairs)), ("valid", 1000)):
                write_lines(folder / f"{split}.{pair}.{language}", sentences(words, count, separator, rng), "utf-8")


def resident_bytes(pid):
    """Zero for a process that has just ended."""
    with contextlib.suppress(OSError, IndexError):
        return 1024 * int(Path(f"/proc/{pid}/status").read_text().split("VmRSS:")[1].split()[0])
    return 0


def children(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return []


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("multi30k", type=Path)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--pairs", type=int, default=3_000_000)
    arguments = parser.parse_args()
    text = arguments.scratch / f"text-{arguments.pairs}"
    if not text.exists():
        with storage.replacing(text) as partial:
            write_corpus(arguments.multi30k, partial, arguments.pairs)

    out = arguments.scratch / f"run-{time.time_ns()}"
    process = subprocess.Popen([sys.executable, "-m", "mnmt", "prepare", "pc32", "--data", text, "--out", out])
    peak = 0
    own_peak = 0
    while process.poll() is None:
        own = resident_bytes(process.pid)
        peak = max(peak, own + sum(map(resident_bytes, children(process.pid))))
        own_peak = max(own_peak, own)
        time.sleep(0.05)
    size = sum(path.stat().st_size for path in text.glob("train.*"))
    print(f"{arguments.pairs:,} pairs, {size / 1e9:.2f} GB of text")
    print(f"at most {peak / 1e9:.2f} GB resident, and {own_peak / 1e9:.2f} GB without sentencepiece's trainer")
    sys.exit(process.returncode)


if __name__ == "__main__":
    main()
