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
    from mnmt.bitext import texts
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
    if gpu and device == "auto":
        device = "cuda"

    inputs = texts.Inputs(
        texts=(src, trg),
        embeddings=(src_embeddings, trg_embeddings),
        dim=dim,
        fp16=fp16,
        encoding=encoding,
        ids=ids or output_ids,
        unify=unify,
        gold=gold,
    )
    embedding = texts.Embedding(
        encoder=encoder, precision=precision, pooling=pooling, tag=tag, languages=(src_lang, trg_lang)
    )
    mining = texts.Mining(
        mode=mode,
        k=neighborhood,
        margin=margin,
        retrieval=retrieval,
        threshold=threshold,
        budget=memory * 2**20,
        approximate=index if approximate else None,
    )
    outputs = texts.Outputs(path=output, ids=output_ids, work=work, verbose=verbose)
    judgement = texts.run(inputs, embedding, mining, outputs, device)
    if judgement:
        print_quality(judgement.given, judgement.best)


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
    from mnmt.bitext.embed import embed_file

    written = embed_file(
        text,
        output,
        encoder=encoder,
        pooling=pooling,
        tag=tag,
        ids=ids,
        encoding=encoding,
        fp16=fp16,
        device=device,
        precision=precision,
    )
    console.print(f"{written.rows:,} rows of {written.dim} dimensions are in {output}")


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
    from mnmt.embedding.similarity import Similarity, compare_encoders, read_multi_way

    def report(result: Similarity) -> None:
        print_accuracies(f"{result.encoder}: similarity search, {result.mean:.1f}% on average", result.accuracies)

    texts = read_multi_way(files, languages.replace(",", " ").split())
    compare_encoders(
        encoders, texts, pooling=pooling, tag=tag, device=device, precision=precision, plot=plot, report=report
    )
    if plot:
        console.print(f"The picture is in {plot}")
