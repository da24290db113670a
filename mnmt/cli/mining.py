"""The mining commands' flags. `mine` takes those of LASER's mine_bitexts.py."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from mnmt.cli.options import Device, Precision
from mnmt.errors import MnmtError
from mnmt.terminal import console

_ENCODER = "One of mnmt's models, or a sentence-transformers model's folder or name."
Pooling = Annotated[Literal["mean", "max"], Option(help="Of an mnmt model's states.")]
Tag = Annotated[
    str | None,
    Option(help="The tag that an mnmt model sees on all text.  [default: en; for mBART's tags, the text's language]"),
]
Encoding = Annotated[str, Option(help="Of the text files.")]
Ids = Annotated[bool, Option("--ids", help="Each line is an ID, a tab and a sentence, as in BUCC.")]
Embeddings = Annotated[Path | None, Option(help="A row for each line: .npy, or raw floats.")]
Language = Annotated[str | None, Option(help="Only an encoder with mBART's tags uses it.")]


def mine(
    src: Annotated[Path, Argument(help="One sentence a line, plain or compressed.")],
    trg: Path,
    output: Annotated[Path, Option(help="It appears whole or not at all.")],
    src_embeddings: Embeddings = None,
    trg_embeddings: Embeddings = None,
    dim: Annotated[int, Option(help="Of raw embeddings.")] = 1024,
    fp16: Annotated[bool, Option("--fp16", help="Raw embeddings are float16.")] = False,
    encoder: Annotated[str | None, Option(help=f"Embeds a side that has no embeddings. {_ENCODER}")] = None,
    pooling: Pooling = "mean",
    tag: Tag = None,
    precision: Precision = "fp32",
    mode: Annotated[
        Literal["mine", "score", "search"],
        Option(help="Find pairs; score line n against line n; or give each source line its best target."),
    ] = "mine",
    neighborhood: Annotated[int, Option("--neighborhood", "-k", help="From 1 to 256.")] = 4,
    margin: Literal["ratio", "distance", "absolute"] = "ratio",
    retrieval: Literal["max", "intersect", "fwd", "bwd"] = "max",
    threshold: Annotated[
        float | None, Option(help="Keep the pairs above it.  [default: 0 with max, else none]")
    ] = None,
    unify: Annotated[bool, Option("--unify", help="Count equal lines as one sentence.")] = False,
    ids: Ids = False,
    output_ids: Annotated[bool, Option("--output-ids", help="Write IDs in place of sentences. Implies --ids.")] = False,
    gold: Annotated[Path | None, Option(help="Pairs of IDs to score the result against. Implies --ids.")] = None,
    approximate: Annotated[bool, Option("--approximate", help="Let a faiss index propose the neighbours.")] = False,
    probes: Annotated[int | None, Option(help="Clusters that --approximate searches.  [default: 64]")] = None,
    memory: Annotated[int, Option(min=1, help="The search's budget on its device, in MiB.")] = 1024,
    work: Annotated[Path | None, Option(help="Keep the embeddings and neighbours here, for other runs.")] = None,
    device: Device = "auto",
    gpu: Annotated[bool, Option("--gpu", help="The same as --device cuda.")] = False,
    encoding: Encoding = "utf-8",
    src_lang: Language = None,
    trg_lang: Language = None,
    verbose: Annotated[bool, Option("--verbose", help="Report each step, and its time.")] = False,
) -> None:
    """Find the translations between two texts. The same command again resumes.

    For many GPUs: torchrun --nproc-per-node N -m mnmt mine ...
    """
    from mnmt.bitext import texts as _texts
    from mnmt.cli.tables import print_quality
    from mnmt.mining import Approximate

    if encoder is None and None in (src_embeddings, trg_embeddings):
        raise MnmtError("give --src-embeddings and --trg-embeddings, or an --encoder")
    if gold and mode != "mine":
        raise MnmtError(f"--gold scores mined pairs, and --mode is {mode}")
    if probes is not None and not approximate:
        raise MnmtError("--probes is a setting of --approximate")
    if threshold and mode != "mine":
        console.print(f"warning: --mode {mode} writes a line for every line, so it has no use for --threshold")
    if threshold is None and retrieval == "max":
        threshold = 0.0
    index = Approximate() if probes is None else Approximate(probes=probes)
    quality = _texts.run(
        _texts.Inputs(
            (src, trg), (src_embeddings, trg_embeddings), dim, fp16, encoding, ids or output_ids, unify, gold
        ),
        _texts.Embedding(encoder, precision, pooling, tag, (src_lang, trg_lang)),
        _texts.Mining(mode, neighborhood, margin, retrieval, threshold, memory << 20, index if approximate else None),
        _texts.Outputs(output, output_ids, work, verbose),
        "cuda" if gpu and device == "auto" else device,
    )
    if quality:
        print_quality(*quality)


def embed(
    text: Annotated[Path, Argument(help="One sentence a line, plain or compressed.")],
    encoder: Annotated[str, Option(help=_ENCODER)],
    output: Annotated[Path, Option(help="NumPy's format if it ends in .npy, and otherwise LASER's raw floats.")],
    fp16: Annotated[bool, Option("--fp16", help="Write float16.")] = False,
    pooling: Pooling = "mean",
    tag: Tag = None,
    ids: Ids = False,
    encoding: Encoding = "utf-8",
    device: Device = "auto",
    precision: Precision = "fp32",
) -> None:
    """Write an embedding for each line. A blank line's is zero."""
    from mnmt import storage
    from mnmt.bitext.corpus import Corpus
    from mnmt.devices import choose_device
    from mnmt.embedding.encoders import load_encoder

    storage.check_output_file(output, [text, *Path(encoder).expanduser().glob("*.*")])
    corpus = Corpus.read(text, encoding, ids=ids)
    model = load_encoder(encoder, choose_device(device), precision, pooling, tag)
    lines = [corpus.sentences[place] if place >= 0 else "" for place in corpus.sentence_of.tolist()]
    model.write(output, lines, text.name, fp16)
    console.print(f"{len(lines):,} rows of {model.dim} dimensions are in {output}")


def similarity(
    encoders: Annotated[list[str], Argument(metavar="ENCODER...", help=_ENCODER)],
    files: Annotated[str, Option(help="A multi-way set, such as 'test.{lang}'.")],
    languages: Annotated[str, Option(help="Such as en,de,fr.  [default: all that have a file]")] = "",
    plot: Annotated[Path | None, Option(help="Draw the languages after t-SNE, a panel for each encoder.")] = None,
    pooling: Pooling = "max",
    tag: Tag = None,
    device: Device = "auto",
    precision: Precision = "fp32",
) -> None:
    """Score similarity search. It prints how often a sentence's nearest is its translation, for every direction."""
    from mnmt.cli.tables import print_accuracies
    from mnmt.devices import choose_device
    from mnmt.embedding import picture as _picture
    from mnmt.embedding import similarity as _similarity
    from mnmt.embedding.encoders import load_encoder

    texts, panels = _similarity.read_multi_way(files, languages.replace(",", " ").split()), {}
    if plot:
        _picture.check_can_draw(plot, min(map(len, texts.values())))
    short = len({Path(name).name for name in encoders}) == len(encoders)
    for name in encoders:
        model = load_encoder(name, choose_device(device), precision, pooling, tag)
        embeddings = {language: model.of(language).embed(lines, language) for language, lines in texts.items()}
        accuracies = _similarity.accuracies(texts, embeddings, choose_device(device))
        mean = sum(accuracies.values()) / len(accuracies)
        print_accuracies(f"{name}: similarity search, {mean:.1f}% on average", accuracies)
        panels[f"{Path(name).name if short else name}: {mean:.1f}% found"] = embeddings
    if plot:
        _picture.draw(plot, panels)
        console.print(f"The picture is in {plot}")
