"""What `mnmt embed` does: from a text to a file with an embedding for each line."""

from pathlib import Path
from typing import NamedTuple

from mnmt import storage
from mnmt.bitext.corpus import Corpus
from mnmt.devices import choose_device
from mnmt.embedding.encoders import load_encoder


class Written(NamedTuple):
    """The shape of the embeddings in the file."""

    rows: int
    dim: int


def embed_file(
    text: Path,
    output: Path,
    *,
    encoder: str,
    pooling: str,
    tag: str | None,
    ids: bool,
    encoding: str,
    fp16: bool,
    device: str,
    precision: str,
) -> Written:
    """Write a row to `output` for each line of `text`. A blank line's is zero."""
    model_files = Path(encoder).expanduser().glob("*.*")
    storage.check_output_file(output, [text, *model_files])
    corpus = Corpus.read(text, encoding, ids=ids)
    model = load_encoder(encoder, choose_device(device), precision, pooling, tag)
    lines = [corpus.sentences[place] if place >= 0 else "" for place in corpus.sentence_of.tolist()]
    model.write(output, lines, text.name, fp16)
    return Written(rows=len(lines), dim=model.dim)
