"""From a text to a file of embeddings: for `mnmt embed`, and for the sides of `mnmt mine` that come without."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from mnmt.mining import open_embeddings
from mnmt.mining.bitext.corpus import Corpus, copy_text
from mnmt.mining.bitext.reading import TextFile
from mnmt.mining.embedding.encoders import Encoder, encoder_files, load_encoder
from mnmt.mining.embedding.whitening import whitened
from mnmt.mining.vectors.rows import Rows
from mnmt.support import storage
from mnmt.support.devices import choose_device
from mnmt.support.world import World

_NAME_BYTES = 16


class Written(NamedTuple):
    """The shape of the embeddings in the file."""

    rows: int
    dim: int


def embed_file(
    text: TextFile,
    output: Path,
    *,
    encoder: str,
    pooling: str,
    tag: str | None,
    whiten: bool,
    fp16: bool,
    device: str,
    precision: str,
) -> Written:
    """Writes a row to `output` for each line of `text`. A blank line's is zero."""
    storage.check_output_file(output, [text.path, *encoder_files(encoder)])
    with storage.writing(output), storage.scratch_for(output.resolve()) as scratch:
        copy_text(text, scratch, unify=None)
        corpus = Corpus.open(text, scratch)
        model = load_encoder(encoder, choose_device(device), precision, pooling, tag)
        if whiten:
            model = whitened(model, corpus.sentences())
        model.write(output, corpus.texts, text.path.name, fp16=fp16)
    return Written(rows=len(corpus.texts), dim=model.dim)


def embed_sides(corpora: Sequence[Corpus], encoder: Encoder, work: Path, world: World, *, whiten: bool) -> list[Rows]:
    """A row for each sentence of one or two texts. One that is in `work` already is not embedded again."""
    encoders = [encoder.of(corpus.file.language) for corpus in corpora]
    if whiten:
        with world.together():
            encoders = [whitened(own, corpus.sentences()) for corpus, own in zip(corpora, encoders, strict=True)]
    paths = [work / f"{_name(corpus, own, world)}.npy" for corpus, own in zip(corpora, encoders, strict=True)]
    # The first process takes one side and the last takes the other, unless the two are equal and so share a file.
    ranks = (0, 0 if paths[0] == paths[-1] else world.size - 1)
    with world.together():
        for corpus, own, path, rank in zip(corpora, encoders, paths, ranks, strict=False):
            if rank == world.rank and not path.exists():
                own.write(path, corpus.sentences(), corpus.file.path.name, fp16=False, progress=world.leads)
    return [Rows(open_embeddings(path)) for path in paths]


def _name(corpus: Corpus, encoder: Encoder, world: World) -> str:
    """From the text and from what the encoder makes of a sentence, which no path or date would tell as surely."""
    digest = hashlib.sha256()
    with world.together():
        if world.leads:  # the others take its word, since their devices may round differently
            digest.update(encoder.encode(["mnmt 0123456789"]).tobytes())
            for sentence in corpus.sentences():
                digest.update(f"{sentence}\n".encode())
    own = torch.tensor(list(digest.digest()[:_NAME_BYTES]))
    return bytes(world.gather(own)[0].tolist()).hex()
