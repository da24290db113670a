"""Translations on disk, so that a second evaluation of a model decodes nothing."""

import dataclasses
import hashlib
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mnmt.evaluation.sets import json_digest
from mnmt.support import storage
from mnmt.support.errors import MnmtError

FOLDER = "translations"


@dataclasses.dataclass(frozen=True)
class Translation:
    """A line for each line of the source, what decoding warned of, and the text file if there is one."""

    lines: list[str]
    warnings: list[str]
    cut_lines: list[int]  # the numbers, from 1, of those that stopped at the length limit
    path: Path | None = None


class SavedTranslations:
    """A folder of plain text files, each with a JSON record of all that decided its text.

    `made_with` describes the model and the decoding. A file is used again only if its whole record is the same.
    """

    def __init__(self, folder: Path, made_with: Mapping[str, Any]) -> None:
        self._folder = folder
        self._made_with = made_with
        self._writable = True

    def find(self, lines: Sequence[str], source: str, target: str) -> Translation | None:
        """None also if the files are damaged or were edited, since they can be made again."""
        made_with = self._provenance(lines, source, target)
        path = self._path(made_with)
        try:
            record = storage.read_json(path.with_suffix(".json"), "translations")
            text = path.read_bytes()
        except (MnmtError, OSError):
            return None
        if record.get("made_with") != made_with or record.get("sha256") != hashlib.sha256(text).hexdigest():
            return None
        translated = text.decode().split("\n")[:-1]
        if len(translated) != len(lines):
            return None
        return Translation(
            lines=translated, warnings=record.get("warnings", []), cut_lines=record.get("cut_lines", []), path=path
        )

    def save(self, lines: Sequence[str], source: str, target: str, translation: Translation) -> Translation:
        """Gives the translation with its path. A folder that cannot be written costs a warning, not the scores."""
        if not self._writable:
            return translation
        made_with = self._provenance(lines, source, target)
        path = self._path(made_with)
        text = "".join(f"{line}\n" for line in translation.lines).encode()
        record = {
            "made_with": made_with,
            "sha256": hashlib.sha256(text).hexdigest(),
            "warnings": translation.warnings,
            "cut_lines": translation.cut_lines,
        }
        try:
            with storage.replacing(path) as partial:
                partial.write_bytes(text)
            storage.write_json(path.with_suffix(".json"), "translations", record)
        except MnmtError as error:
            self._writable = False
            warnings.warn(f"translations are not saved; give --translations FOLDER. ({error})", stacklevel=2)
            return translation
        return dataclasses.replace(translation, path=path)

    def _provenance(self, lines: Sequence[str], source: str, target: str) -> dict[str, Any]:
        return {"source": source, "target": target, "source_text": json_digest(lines), **self._made_with}

    def _path(self, made_with: Mapping[str, Any]) -> Path:
        return self._folder / f"{made_with['source']}-{made_with['target']}.{json_digest(made_with)[:12]}.txt"
