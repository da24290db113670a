"""Finds the text that `mnmt evaluate` is to score."""

from collections.abc import Sequence
from pathlib import Path

from mnmt.data.corpus import Bitext, Corpus, find_bitexts
from mnmt.errors import MnmtError
from mnmt.settings import validate
from mnmt.terminal import console
from mnmt.training import run_folder
from mnmt.training.recipe import load_recipe


def find_test_sets(
    model: Path, languages: Sequence[str], recipe: Path | None, files: str | None, data: Path | None, split: str
) -> list[Bitext]:
    if files is not None:
        if recipe is not None or split != "test":
            raise MnmtError("--files names the text itself, so it takes no --recipe or --valid")
        return _multi_way(files, data or Path(), languages)
    if recipe is not None:
        settings = load_recipe(recipe).data
    else:
        runs = [folder for folder in model.resolve().parents if (folder / run_folder.FILE_NAME).is_file()]
        if not runs:
            raise MnmtError(f"{model} is not inside a run's folder; name the test sets with --recipe or --files")
        settings = run_folder.read_recipe(runs[0]).data
    if not getattr(settings, split):
        raise MnmtError("the recipe has no data.test; use --valid, --files or another --recipe")
    return find_bitexts(getattr(settings, split), data or settings.folder)


def _multi_way(files: str, folder: Path, languages: Sequence[str]) -> list[Bitext]:
    present = [
        language for language in languages if (folder / files.replace("{lang}", language)).expanduser().is_file()
    ]
    if len(present) < 2 or "{lang}" not in files:
        raise MnmtError(
            f"--files {files!r} must name a file for two or more of {', '.join(languages)}, "
            "with {lang} for the language"
        )
    if absent := [language for language in languages if language not in present]:
        console.print(f"warning: --files has nothing for {', '.join(absent)}")
    return find_bitexts(
        [validate(Corpus, {"languages": present, "files": str(Path(files).expanduser())}, "--files")], folder
    )
