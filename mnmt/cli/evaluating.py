"""The command that scores models' translations."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from mnmt.cli.options import (
    BatchTokens,
    Beam,
    Data,
    DecodingPrecision,
    Device,
    LengthPenalty,
    MaxOutput,
    NoRepeatNgram,
    SplitSentences,
)
from mnmt.support.terminal import console

_Several = list[str] | None


def evaluate(
    model: Annotated[
        list[str],
        Argument(
            metavar="MODEL...",
            help="Models' folders, such as RUN/final. NAME=MODEL names a row of the table, and models of one name are "
            "its seeds. MODEL@en goes through English. A file, or a pattern such as 'output.{pair}.txt', is "
            "another system's translations.",
        ),
    ],
    recipe: Annotated[
        Path | None, Option(help="Take the test sets from this recipe.  [default: the first model's run]")
    ] = None,
    files: Annotated[
        _Several, Option(metavar="[NAME=]PATTERN", help="Or from files such as 'test.{lang}'. May be repeated.")
    ] = None,
    data: Data = None,
    valid: Annotated[bool, Option("--valid", help="Score the validation sets.")] = False,
    sets: Annotated[_Several, Option(metavar="NAMES", help="Only these test sets, with commas between them.")] = None,
    directions: Annotated[
        _Several, Option(metavar="LIST", help="Only these, such as de-fr,fr-de or '*-en' or zero-shot.")
    ] = None,
    baseline: Annotated[
        str | None, Option(metavar="NAME", help="Test the other rows against this one, by paired bootstrap.")
    ] = None,
    pivot: Annotated[str | None, Option(help="The zero-shot directions go through this language.")] = None,
    tokenize: Annotated[
        _Several,
        Option(metavar="[LANG=]NAME", help="BLEU's tokenizer, such as intl or th=char.  [default: by the script]"),
    ] = None,
    moses: Annotated[bool, Option("--moses", help="BLEU over Moses-tokenised text, as reported for PC32.")] = False,
    lowercase: Annotated[bool, Option("--lowercase", help="BLEU ignores case.")] = False,
    kind: Annotated[
        Literal["text", "markdown", "csv", "latex"], Option("--format", help="Of the tables on standard output.")
    ] = "text",
    output: Annotated[
        list[Path] | None, Option(help="Also write the tables to a .md, .csv, .tex or .txt file. May be repeated.")
    ] = None,
    json_path: Annotated[Path | None, Option("--json", help="[default: scores*.json in each MODEL]")] = None,
    translations: Annotated[
        Path | None, Option(help="Save and reuse translations here.  [default: MODEL/translations]")
    ] = None,
    similarity: Annotated[bool, Option("--similarity", help="Add a column for similarity search.")] = False,
    cost: Annotated[bool, Option("--cost", help="Add a column for the time of a training update.")] = False,
    beside: Annotated[
        Path | None,
        Option(metavar="CSV", help="Add this file's columns, such as a paper's figures, by the rows' names."),
    ] = None,
    beam: Beam = None,
    length_penalty: LengthPenalty = None,
    max_output: MaxOutput = None,
    no_repeat_ngram: NoRepeatNgram = None,
    split_sentences: SplitSentences = None,
    batch_tokens: BatchTokens = 2048,
    device: Device = "auto",
    precision: DecodingPrecision = "fp32",
) -> None:
    """Score models in every direction. It prints BLEU, chrF, chrF++ and the share in the wrong language."""
    from mnmt.evaluation import api as evaluating

    evaluation = evaluating.evaluate(
        model,
        recipe=recipe,
        files=files or (),
        data=data,
        valid=valid,
        sets=sets or (),
        directions=directions or (),
        baseline=baseline,
        pivot=pivot,
        tokenize=tokenize or (),
        moses=moses,
        lowercase=lowercase,
        beam=beam,
        length_penalty=length_penalty,
        max_output=max_output,
        no_repeat_ngram=no_repeat_ngram,
        split_sentences=split_sentences,
        batch_tokens=batch_tokens,
        device=device,
        precision=precision,
        translations=translations,
        json=json_path,
        output=output or (),
        similarity=similarity,
        cost=cost,
        beside=beside,
    )
    typer.echo(evaluation.tables(kind).encode(), nl=False)  # UTF-8, whatever the locale
    for path in evaluation.files:
        console.print(f"Written to {path}")


COMMANDS = (evaluate,)
