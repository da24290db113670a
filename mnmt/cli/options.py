"""Options that several commands take."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
Precision = Annotated[str, Option(help="fp32, bf16, fp16, or auto for what is fast on the device.")]
DecodingPrecision = Annotated[
    str, Option(help="fp32, bf16, fp16, int8 (on a CPU), or auto for what is fast on the device.")
]
RecipePath = Annotated[Path, Argument(metavar="RECIPE", help="A TOML file, or a name that `mnmt recipe` lists.")]
ModelPath = Annotated[Path, Argument(metavar="MODEL", help="A model's folder, such as RUN/final.")]
RunFolder = Annotated[Path, Option("--out", help="The run's folder. The same command again resumes it.")]
NewFolder = Annotated[Path, Option("--out", help="A new or empty folder.")]
Data = Annotated[Path | None, Option(help="The folder with the text, in place of the recipe's data.folder.")]
Overrides = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Such as stages.final.alpha=0.5.")]
AllowChanges = Annotated[bool, Option("--allow-changes", help="Let begun work go on with new settings.")]
Pivot = Annotated[str | None, Option(help="Go through this language.")]
Beam = Annotated[int | None, Option(help="1 is greedy.  [default: the recipe's]")]
LengthPenalty = Annotated[float | None, Option(help="[default: the recipe's]")]
BatchTokens = Annotated[int, Option(min=1, help="Source tokens to decode at once.")]
MaxOutput = Annotated[
    int | None, Option(min=1, help="The most pieces in a translation.  [default: 3 x the source's + 10]")
]
NoRepeatNgram = Annotated[int | None, Option(min=0, help="No run of this many pieces may come twice.  [default: off]")]
SplitSentences = Annotated[
    bool | None, Option(help="Translate each sentence of a line by itself, and join them again.  [default: on]")
]
