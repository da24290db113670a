"""Learns a vocabulary from a sample of the training text, within a limit on memory."""

import collections
import contextlib
import itertools
import json
import math
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mnmt.data import learner
from mnmt.data.cleaning import Judged
from mnmt.data.corpus import DataSettings
from mnmt.data.spaces import lossless_rules, one_line, tidy
from mnmt.data.vocabulary import EOS, PAD, UNK, Vocabulary
from mnmt.support.errors import MnmtError
from mnmt.support.terminal import console

_LONGEST = 4192  # bytes; sentencepiece skips a longer sentence
_PILES = 101  # odd, so that a pair's two languages do not keep to piles of their own
_IN_THIS_PROCESS = 1 << 19  # bytes of sample, which are learnt in about a second


class _Cost(NamedTuple):
    """The bytes that sentencepiece's trainer needs, from measurements on text with and without spaces."""

    sentence: int
    byte: int
    new_character: int  # for each character of a word that has not come before


_COSTS = {
    "bpe": _Cost(sentence=100, byte=5, new_character=200),
    "unigram": _Cost(sentence=100, byte=30, new_character=100),
}


def sample_sentences(shards: Sequence[Judged], settings: DataSettings) -> Iterator[str]:
    """At most about `vocab_sentences`, shared among the languages by the sampling temperature."""
    lines: collections.Counter[str] = collections.Counter()
    for judged in shards:
        for language in judged.shard.languages:
            lines[language] += len(judged)
    shares = {language: max(count, 1) ** (1 / settings.temperature) for language, count in lines.items()}
    quota = {language: settings.vocab_sentences * share / sum(shares.values()) for language, share in shares.items()}
    rng = random.Random(0)
    for judged in shards:
        languages = judged.shard.languages
        for row in judged:
            for language, sentence in zip(languages, row, strict=True):
                if sentence.strip() and rng.random() * lines[language] < quota[language]:
                    yield sentence


def learn_vocabulary(
    sentences: Iterable[str], languages: Sequence[str], settings: DataSettings, scratch: Path
) -> Vocabulary:
    """Trains sentencepiece, and reserves a tag for each language. The sentences wait in the folder `scratch`."""
    lossless = settings.normalization == "lossless"
    options: dict[str, Any] = {
        "model_type": settings.vocab_type,
        "hard_vocab_limit": False,  # a small corpus gets a smaller vocabulary
        "byte_fallback": True,
        "character_coverage": 0.9999,
        "control_symbols": [f"<{language}>" for language in languages],
        "pad_id": PAD,
        "unk_id": UNK,
        "eos_id": EOS,
        "bos_id": -1,
        "minloglevel": 2,
    }
    if not lossless:
        options["normalization_rule_name"] = settings.normalization
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        # Each pile is an even sample of the whole, so the first few can stand for it.
        piles = [Path(folder, str(i)) for i in range(1 if settings.vocab_memory is None else _PILES)]
        total = _deal(map(one_line if lossless else tidy, sentences), piles)
        if not total:
            raise MnmtError(
                f"there is no sentence of up to {_LONGEST} bytes to learn a vocabulary from. Check that the text has "
                f"a sentence on each line, or raise data.vocab_sentences from {settings.vocab_sentences}."
            )
        size = options["vocab_size"] = settings.vocab_size or _suited_size(piles, total)
        count = total
        if settings.vocab_memory is not None:
            count = _count_within(_shuffled(piles), _COSTS[settings.vocab_type], settings.vocab_memory * 1e9)
        limited = f", as many as data.vocab_memory = {settings.vocab_memory} GB allows" if count < total else ""
        console.print(f"learning a vocabulary of up to {size:,} pieces from {count:,} sentences{limited}")
        job: dict[str, Any] = {
            "paths": list(map(str, piles)),
            "sentences": count,
            "rules": lossless_rules().serialized_normalizer_spec().hex() if lossless else "",
            "options": options,
        }
        is_small = sum(pile.stat().st_size for pile in piles) <= _IN_THIS_PROCESS
        try:
            model = learner.train(**job) if is_small else _train_apart(job)
        except (RuntimeError, ValueError, MemoryError, ChildProcessError) as error:
            reason = _explain(error, settings)
            raise MnmtError(f"could not learn a vocabulary with data.vocab_size = {size}: {reason}.") from None
    return Vocabulary(model)


def _deal(sentences: Iterable[str], piles: list[Path]) -> int:
    """Writes the sentences to the files in turn, and returns their number."""
    count = 0
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(pile.open("wb")) for pile in piles]
        for sentence in sentences:
            line = sentence.encode()
            if len(line) <= _LONGEST:
                files[count % len(files)].write(line + b"\n")
                count += 1
    return count


def _suited_size(piles: list[Path], sentences: int) -> int:
    """In thousands. A small text could not teach many pieces, but a large alphabet must leave room for words."""
    characters: set[str] = set()
    for pile in piles:
        with pile.open(encoding="utf-8", newline="") as lines:
            characters.update(itertools.chain.from_iterable(lines))
    wanted = max(20 * math.sqrt(sentences), 1000 + 2 * len(characters))
    return int(round(wanted, -3))


def _shuffled(piles: list[Path]) -> Iterator[bytes]:
    """The lines of each pile, once it is shuffled on the disk. Or else one cut short would lack the last languages."""
    rng = random.Random(0)
    for pile in piles:
        lines = pile.read_bytes().splitlines(keepends=True)
        rng.shuffle(lines)
        pile.write_bytes(b"".join(lines))
        yield from lines


def _count_within(lines: Iterable[bytes], cost: _Cost, memory: float) -> int:
    """How many of the first lines can be learnt from in `memory` bytes."""
    known: set[bytes] = set()
    count = 0
    for line in lines:
        new = set(line.split()).difference(known)
        known.update(new)
        memory -= cost.sentence + cost.byte * len(line)
        if new:
            memory -= cost.new_character * len(b" ".join(new).decode())
        if memory < 0:
            break
        count += 1
    return count


def _train_apart(job: dict[str, Any]) -> bytes:
    """`learner.train`, in another process."""
    command = [sys.executable, learner.__file__, str(os.getpid())]
    done = subprocess.run(command, input=json.dumps(job).encode(), capture_output=True)
    if done.returncode == 0:
        return done.stdout
    errors = done.stderr.decode(errors="replace").strip()
    if done.returncode == -signal.SIGKILL or "bad_alloc" in errors or "MemoryError" in errors:
        raise MemoryError
    if done.returncode < 0:
        raise ChildProcessError(f"sentencepiece was stopped by {signal.Signals(-done.returncode).name}")
    raise RuntimeError(errors.rpartition("\n")[2])


def _explain(error: Exception, settings: DataSettings) -> str:
    """Why learning failed, in the recipe's terms."""
    text = str(error)
    if isinstance(error, MemoryError):
        return "it ran out of memory, or was killed. Set a lower data.vocab_memory"
    if isinstance(error, ChildProcessError):
        return text
    if needed := re.search(r"smaller than required_chars\. \d+ vs (\d+)", text):
        return f"the text's characters, the 256 bytes and the tags alone need {needed[1]} pieces. Raise it"
    if "all_chars_count" in text or "empty()" in text:
        return f"nothing is left of the text after data.normalization = {settings.normalization!r}"
    # Its message follows a status, a place in its source code and the condition that failed.
    message = re.sub(r".*INTERNAL: (\S+\(\d+\) )?(\[.*?\] (?=\S))?", "", text, flags=re.IGNORECASE)
    return f"sentencepiece says: {message.rstrip('. ')}"
