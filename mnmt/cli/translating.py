"""The commands that decode with a model."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from mnmt.cli.options import (
    BatchTokens,
    Beam,
    DecodingPrecision,
    Device,
    LengthPenalty,
    MaxOutput,
    ModelPath,
    NoRepeatNgram,
    Pivot,
    SplitSentences,
)
from mnmt.support.errors import MnmtError

if TYPE_CHECKING:
    from mnmt.decoding.sampling import Sampling

_Output = Annotated[
    Path | None, Option(help="A file, plain or compressed, in place of standard output. It appears whole.")
]


def translate(
    model: ModelPath,
    to: Annotated[str, Option(help="The language to translate into.")],
    source: Annotated[
        str | None, Option("--from", help="The input's language. Only mBART, NLLB and M2M100 need it.")
    ] = None,
    file: Annotated[
        Path | None, Option("--input", help="A file, plain or compressed, in place of standard input.")
    ] = None,
    output: _Output = None,
    pivot: Pivot = None,
    beam: Beam = None,
    length_penalty: LengthPenalty = None,
    nbest: Annotated[
        int | None, Option(min=1, help="Write this many translations of each line, with their scores, as JSON.")
    ] = None,
    max_output: MaxOutput = None,
    no_repeat_ngram: NoRepeatNgram = None,
    split_sentences: SplitSentences = None,
    sample: Annotated[bool, Option("--sample", help="Draw translations at random, in place of a search.")] = False,
    seed: Annotated[int | None, Option(help="With --sample.  [default: 0]")] = None,
    temperature: Annotated[float | None, Option(help="With --sample: divides the logits.  [default: 1]")] = None,
    top_k: Annotated[int | None, Option(help="With --sample: draw from only this many pieces.")] = None,
    top_p: Annotated[float | None, Option(help="With --sample: draw from only this share of the probability.")] = None,
    batch_tokens: BatchTokens = 2048,
    device: Device = "auto",
    precision: DecodingPrecision = "fp32",
) -> None:
    """Translate standard input. There is one line out for each line in, as it arrives."""
    from mnmt.decoding import files
    from mnmt.decoding.translator import Translator, decoding_settings, start_job

    if split_sentences and nbest is not None:
        raise MnmtError("--nbest ranks translations of a whole line, so leave out --split-sentences")
    sampling = _sampling(sample, seed=seed, temperature=temperature, top_k=top_k, top_p=top_p)
    _check_output(output, model, file or Path("/dev/stdin"))

    translator = Translator.load(model, device=device, precision=precision)
    settings = decoding_settings(
        translator,
        n=nbest or 1,
        beam=beam,
        length_penalty=length_penalty,
        max_output=max_output,
        no_repeat_ngram=no_repeat_ngram,
        split_sentences=split_sentences,
        sample=sampling,
    )
    job = start_job(translator, settings, source=source, to=to, pivot=pivot, sample=sampling, batch_tokens=batch_tokens)
    is_typed = file is None and sys.stdin.isatty()
    files.translate(job, file, output, nbest=nbest, show_progress=_has_room_for_progress(output) and not is_typed)


def score(
    model: ModelPath,
    sources: Annotated[Path, Argument(help="A file of sentences, plain or compressed.")],
    targets: Annotated[Path, Argument(help="Their translations, line for line.")],
    to: Annotated[str, Option(help="The language of the targets.")],
    source: Annotated[
        str | None, Option("--from", help="The language of the sources. Only mBART, NLLB and M2M100 need it.")
    ] = None,
    output: _Output = None,
    tokens: Annotated[bool, Option("--tokens", help="Also write each piece and its log-probability.")] = False,
    length_penalty: LengthPenalty = None,
    batch_tokens: BatchTokens = 2048,
    device: Device = "auto",
    precision: DecodingPrecision = "fp32",
) -> None:
    """Say how likely the model finds given translations. There is one line of JSON for each pair."""
    from mnmt.decoding import files
    from mnmt.decoding.translator import Translator, decoding_settings, start_job

    _check_output(output, model, sources, targets)
    translator = Translator.load(model, device=device, precision=precision)
    settings = decoding_settings(translator, length_penalty=length_penalty)
    job = start_job(translator, settings, source=source, to=to, batch_tokens=batch_tokens)
    files.score(job, sources, targets, output, with_tokens=tokens, show_progress=_has_room_for_progress(output))


def _sampling(is_wanted: bool, **options: float | None) -> "Sampling | None":
    """Of those options that were given."""
    from mnmt.decoding.sampling import Sampling

    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    if is_wanted:
        return Sampling(**given)
    if given:
        flag = next(iter(given)).replace("_", "-")
        raise MnmtError(f"--{flag} is a setting of sampling, so add --sample")
    return None


def _check_output(output: Path | None, model: Path, *inputs: Path) -> None:
    from mnmt.model.folder import model_files
    from mnmt.support import storage

    if output is not None:
        storage.check_output_file(output, [*inputs, *model_files(model)])


def _has_room_for_progress(output: Path | None) -> bool:
    """Not on a terminal that the results are written to."""
    return output is not None or not sys.stdout.isatty()


COMMANDS = (translate, score)
