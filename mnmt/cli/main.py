"""The commands. Each imports what it needs when it runs, so that `--help` and mistakes are answered at once."""

import json
import os
import re
import signal
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Argument, Option

from mnmt.cli import evaluating, mining, translating
from mnmt.cli.options import AllowChanges, Data, Device, ModelPath, NewFolder, Overrides, RecipePath, RunFolder
from mnmt.support.errors import MnmtError, is_out_of_memory
from mnmt.support.terminal import console

if TYPE_CHECKING:
    from mnmt.training.recipe import Recipe

app = typer.Typer(
    help="Multilingual translation with CrossConST, and bitext mining.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _recipe(path: Path, data: Path | None, overrides: list[str] | None) -> "Recipe":
    from mnmt.training.recipe_file import load_recipe

    folder = [] if data is None else [f"data.folder={json.dumps(str(data), ensure_ascii=False)}"]
    return load_recipe(path, [*(overrides or []), *folder])


@app.command()
def prepare(
    recipe: RecipePath,
    out: RunFolder,
    data: Data = None,
    overrides: Overrides = None,
    allow_changes: AllowChanges = False,
) -> None:
    """Learn the vocabulary and encode the text. `train` does this itself if it is not done."""
    from mnmt.training import run

    run.prepare(_recipe(recipe, data, overrides), out, allow_changes=allow_changes)
    console.print(f"The prepared data is in {out / 'data'}")


@app.command()
def train(
    recipe: RecipePath,
    out: RunFolder,
    data: Data = None,
    overrides: Overrides = None,
    stage: Annotated[list[str] | None, Option(help="Train only this stage. May be repeated.")] = None,
    device: Device = "auto",
    allow_changes: AllowChanges = False,
) -> None:
    """Train the recipe's stages. For many GPUs: torchrun --nproc-per-node N -m mnmt train ..."""
    from mnmt.training import run

    run.train(_recipe(recipe, data, overrides), out, stages=stage or (), device=device, allow_changes=allow_changes)


@app.command()
def criss(
    recipe: RecipePath,
    out: RunFolder,
    data: Data = None,
    overrides: Overrides = None,
    device: Device = "auto",
    allow_changes: AllowChanges = False,
) -> None:
    """Learn from monolingual text. It trains the recipe's stages, then mines and trains in turns.

    For many GPUs: torchrun --nproc-per-node N -m mnmt criss ...
    """
    from mnmt.criss import report
    from mnmt.criss.loop import run_criss

    if (tables := run_criss(_recipe(recipe, data, overrides), out, device, allow_changes)) is not None:
        print(tables)
        console.print(f"The model is in {out / 'final'}, and the report in {out / report.TABLE}")


def _add(*commands: Callable[..., None]) -> None:
    for command in commands:
        app.command()(command)


_add(*translating.COMMANDS, *evaluating.COMMANDS)


@app.command()
def average(models: Annotated[list[Path], Argument(help="Such as RUN/final/snapshots/*.")], out: NewFolder) -> None:
    """Write a model whose weights are the mean of these models'."""
    from mnmt.model import folder

    folder.average(models, out)
    console.print(f"The average of {len(models)} is in {out}")


@app.command()
def export(
    model: ModelPath,
    out: NewFolder,
    kind: Annotated[Literal["ctranslate2", "transformers"], Option("--format")] = "ctranslate2",
    quantization: Annotated[str | None, Option(help="int8, float16, or another of CTranslate2's types.")] = None,
) -> None:
    """Convert a model for CTranslate2 or transformers."""
    from mnmt.conversion.ctranslate import export
    from mnmt.conversion.exporting import export_model

    if kind == "ctranslate2":
        export(model, out, quantization)
        console.print(f"The CTranslate2 model is in {out}")
    elif quantization is None:
        family = export_model(model, out)
        console.print(f"The transformers model is in {out}: a {family.network.architecture} with a {family.tokenizer}")
    else:
        raise MnmtError("--quantization is a setting of --format ctranslate2")


@app.command("import")
def import_(
    name: Annotated[str, Argument(metavar="CHECKPOINT", help="A folder, or a name on the Hugging Face Hub.")],
    out: NewFolder,
    trim: Annotated[
        list[Path] | None,
        Option(metavar="TEXT", help="Keep only the pieces that this file uses. Give it once for each file."),
    ] = None,
) -> None:
    """Make a model from a transformers checkpoint. It takes mBART, NLLB, M2M100 or Marian, with its tokenizer."""
    from mnmt.conversion.importing import import_model
    from mnmt.data.formats.reader import read_sentences

    if missing := [path for path in trim or () if not path.is_file()]:
        raise MnmtError(f"there is no file {missing[0]}")
    model = import_model(name, out, (line for path in trim for line in read_sentences(path)) if trim else None)
    count, embedding = sum(p.numel() for p in model.network.parameters()), model.network.embedding.weight.numel()
    console.print(
        f"The model is in {out}: {len(model.vocabulary):,} pieces and {count:,} parameters, which with their "
        f"gradients and Adam's state take {16 * count / 1e9:.3g} GB."
    )
    if not trim:
        console.print(f"{embedding / count:.0%} of that is the vocabulary. --trim TEXT keeps only what your text uses.")


@app.command()
def demo(out: RunFolder, device: Device = "auto") -> None:
    """Try CrossConST on a generated toy corpus. It shows the zero-shot scores before and after."""
    from mnmt.cli.demo import print_demo
    from mnmt.demo import run_demo

    print_demo(run_demo(out, device))


@app.command("recipe")
def show_recipe(name: Annotated[str | None, Argument(help="Without one, the names are listed.")] = None) -> None:
    """Print a built-in recipe, to start your own from."""
    from mnmt.recipes import built_in_recipes

    recipes = built_in_recipes()
    if name is not None and name not in recipes:
        raise MnmtError(f"there is no recipe {name!r}; mnmt has {', '.join(recipes)}")
    sys.stdout.buffer.write(recipes[name].read_bytes() if name else "".join(f"{x}\n" for x in recipes).encode())


@app.command()
def doctor() -> None:
    """Check the backends on this machine. Each is compared with float64, or says why it is off."""
    from mnmt.doctor.findings import describe, examine

    print(describe(), end="\n\n")
    failed = False
    for finding in examine():
        print(f"{finding.state:<7}{finding.subject:<26} {finding.detail}", flush=True)
        failed |= finding.state == "FAILED"
    raise typer.Exit(int(failed))


_add(mining.mine, mining.embed, mining.similarity)


def _with_home(argument: str) -> str:
    """A shell leaves the ~ of `--out=~/runs` as it is, which would make a folder of that name."""
    match = re.fullmatch(r"(--[\w-]+=)?(~(?:/.*)?)", argument)
    return f"{match[1] or ''}{Path(match[2]).expanduser()}" if match else argument


def main() -> None:
    """Runs the command line. What a user can put right is one line on standard error, and exit status 1."""
    # As an exception, SIGTERM lets a command remove its half-written files and end its child processes.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    warnings.showwarning = lambda message, *_, **__: console.print(f"warning: {message}")
    try:
        app([_with_home(argument) for argument in sys.argv[1:]], prog_name="mnmt")
    except UnicodeEncodeError as error:
        console.print(f"error: {error}. If a path or a name is not ASCII, set PYTHONUTF8=1 or use a UTF-8 locale.")
        sys.exit(1)
    except (MnmtError, OSError) as error:
        console.print(f"error: {error}")
        sys.exit(1)
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        console.print(f"error: out of memory. {error}")
        sys.exit(1)
