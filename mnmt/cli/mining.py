"""The mining commands' flags. `mine` takes those of LASER's mine_bitexts.py."""

import enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from mnmt.cli.options import Device, Precision
from mnmt.support.errors import MnmtError
from mnmt.support.terminal import console

if TYPE_CHECKING:
    from mnmt.mining.bitext.mine import Result

_ENCODER = "One of mnmt's models, or a sentence-transformers model's folder or name."
Pooling = Annotated[Literal["mean", "max"], Option(help="Of an mnmt model's states.")]
Tag = Annotated[
    str | None,
    Option(help="The tag that an mnmt model sees on all text.  [default: en; if it tags sources, the text's language]"),
]
Encoding = Annotated[str, Option(help="Of the text files.")]
Ids = Annotated[bool, Option("--ids", help="Each line is an ID, a tab and a sentence, as in BUCC.")]
Embeddings = Annotated[Path | None, Option(help="A row for each line: .npy, or raw floats.")]
Language = Annotated[str | None, Option(help="For a file of several languages, --clean, and a source's tag.")]
Column = Annotated[str | None, Option(help="The name or number of the column to read, if the text is a table.")]
_WHITEN = "Centre and scale each text's embeddings, by its own statistics."
_TEXT = "One sentence a line, or a corpus in another format. It may be compressed."


class Rule(str, enum.Enum):
    """A value of --clean."""

    COPIES = "copies"
    DUPLICATES = "duplicates"
    WRONG_LANGUAGE = "wrong-language"


def _threshold(text: str) -> float | None:
    return None if text == "auto" else float(text)


def mine(
    src: Annotated[Path, Argument(help=_TEXT)],
    trg: Path,
    output: Annotated[Path, Option(help="It appears whole or not at all.")],
    src_embeddings: Embeddings = None,
    trg_embeddings: Embeddings = None,
    dim: Annotated[int, Option(help="Of raw embeddings.")] = 1024,
    fp16: Annotated[bool, Option("--fp16", help="Raw embeddings are float16.")] = False,
    encoder: Annotated[str | None, Option(help=f"Embeds a side that has no embeddings. {_ENCODER}")] = None,
    pooling: Pooling = "mean",
    tag: Tag = None,
    whiten: Annotated[
        bool | None, Option(help=f"{_WHITEN}  [default: with an mnmt model, if the threshold is estimated]")
    ] = None,
    precision: Precision = "fp32",
    mode: Annotated[
        Literal["mine", "score", "filter", "search"],
        Option(
            help="Find pairs; score line n against line n; keep the best of those; or give each source line its target."
        ),
    ] = "mine",
    neighborhood: Annotated[int, Option("--neighborhood", "-k", help="From 1 to 256.")] = 4,
    margin: Literal["ratio", "distance", "absolute"] = "ratio",
    retrieval: Literal["max", "intersect", "fwd", "bwd"] = "max",
    threshold: Annotated[
        float | None,
        Option(parser=_threshold, metavar="NUMBER", help="Keep the pairs above it.  [default: auto, an estimate]"),
    ] = None,
    unify: Annotated[
        bool | None,
        Option(help="Count lines that differ only in spacing as one sentence.  [default: in mine and filter modes]"),
    ] = None,
    unify_ignoring: Annotated[
        Literal["nothing", "spacing", "punctuation", "digits"] | None,
        Option(help="Implies --unify. Each also ignores what those before it do, and punctuation ignores case."),
    ] = None,
    clean: Annotated[
        list[Rule] | None, Option(help="Leave such pairs out, as copies are by default. May be repeated.")
    ] = None,
    keep_copies: Annotated[
        bool, Option("--keep-copies", help="Keep the pairs whose two sentences are the same.")
    ] = False,
    max_ratio: Annotated[
        float | None,
        Option(min=1, help="Leave a pair out if one side has over this many times the other's characters."),
    ] = None,
    held_out: Annotated[
        list[Path] | None, Option(metavar="TEXT", help="Leave out pairs with a sentence of this text. May be repeated.")
    ] = None,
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
    src_column: Column = None,
    trg_column: Column = None,
    verbose: Annotated[bool, Option("--verbose", help="Report each step, and its time.")] = False,
) -> None:
    """Find the translations between two texts. The same command again resumes.

    For many GPUs: torchrun --nproc-per-node N -m mnmt mine ...
    """
    from mnmt.data.corpus import CleanSettings
    from mnmt.mining.bitext.mine import run
    from mnmt.mining.bitext.reading import TextFile
    from mnmt.mining.bitext.request import Cleaning, Embedding, Inputs, Mining, Outputs, Request
    from mnmt.support.settings import validate

    has_ids = ids or output_ids or gold is not None
    source = TextFile(src, encoding, ids=has_ids, language=src_lang, column=src_column, column_flag="--src-column")
    target = TextFile(trg, encoding, ids=has_ids, language=trg_lang, column=trg_column, column_flag="--trg-column")
    mining = Mining(
        mode=mode,
        k=neighborhood,
        margin=margin,
        retrieval=retrieval,
        threshold=threshold,
        budget=memory * 2**20,
        approximate=approximate,
        probes=probes,
    )
    if unify is False and unify_ignoring:
        raise MnmtError("--unify-ignoring says how to merge lines, and --no-unify not to; give one of them")
    if keep_copies and Rule.COPIES in (clean or ()):
        raise MnmtError("--clean copies leaves copies out, and --keep-copies keeps them; give one of them")
    unifies = mining.chooses_pairs if unify is None else unify
    rules: dict[str, object] = {rule.name.lower(): rule in (clean or ()) for rule in Rule}
    rules |= {"overlap": bool(held_out), "max_ratio": max_ratio}
    if mining.chooses_pairs:
        rules["copies"] = not keep_copies
    request = Request(
        inputs=Inputs(
            texts=(source.with_other_side(target), target.with_other_side(source)),
            embeddings=(src_embeddings, trg_embeddings),
            dim=dim,
            fp16=fp16,
            unify=unify_ignoring or ("spacing" if unifies else None),
            gold=gold,
        ),
        embedding=Embedding(encoder=encoder, precision=precision, pooling=pooling, tag=tag, whiten=whiten),
        mining=mining,
        cleaning=Cleaning(rules=validate(CleanSettings, rules, "--max-ratio"), held_out=tuple(held_out or ())),
        outputs=Outputs(path=output, ids=output_ids, kept_work=work, verbose=verbose),
    )
    if result := run(request, "cuda" if gpu and device == "auto" else device):
        _print_result(result, output)


def _print_result(result: "Result", output: Path) -> None:
    from mnmt.cli.tables import print_quality
    from mnmt.data.cleaning import describe

    if errors := result.errors:
        print(f" - errors: {errors.wrong}={100 * errors.wrong / max(errors.compared, 1):.2f}%")  # as LASER does
    if result.estimate:
        console.print(result.estimate)
    if result.left_out:
        console.print(f"left out {describe(result.left_out)}")
    console.print(f"{result.lines:,} lines are in {output}")
    if result.judgement:
        print_quality(result.judgement.given, result.judgement.best)


def embed(
    text: Annotated[Path, Argument(help=_TEXT)],
    encoder: Annotated[str, Option(help=_ENCODER)],
    output: Annotated[Path, Option(help="NumPy's format if it ends in .npy, and otherwise LASER's raw floats.")],
    fp16: Annotated[bool, Option("--fp16", help="Write float16.")] = False,
    pooling: Pooling = "mean",
    tag: Tag = None,
    whiten: Annotated[bool, Option("--whiten", help=_WHITEN)] = False,
    ids: Ids = False,
    column: Column = None,
    encoding: Encoding = "utf-8",
    device: Device = "auto",
    precision: Precision = "fp32",
) -> None:
    """Write an embedding for each line. A blank line's is zero."""
    from mnmt.mining.bitext.embed import embed_file
    from mnmt.mining.bitext.reading import TextFile

    written = embed_file(
        TextFile(text, encoding, ids=ids, column=column),
        output,
        encoder=encoder,
        pooling=pooling,
        tag=tag,
        whiten=whiten,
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
    from mnmt.mining.embedding.similarity import Similarity, compare_encoders, find_multi_way

    def report(result: Similarity) -> None:
        print_accuracies(f"{result.encoder}: similarity search, {result.mean:.1f}% on average", result.accuracies)

    paths = find_multi_way(files, languages.replace(",", " ").split())
    compare_encoders(
        encoders, paths, pooling=pooling, tag=tag, device=device, precision=precision, plot=plot, report=report
    )
    if plot:
        console.print(f"The picture is in {plot}")
