"""The files that an evaluation writes. No measurement replaces a different one, unless the user names the file."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mnmt.evaluation.report import Evaluation, format_of
from mnmt.evaluation.results import Comparison
from mnmt.evaluation.scores import Scores
from mnmt.evaluation.sets import Task, json_digest
from mnmt.model.folder import DecodingSettings
from mnmt.support import storage
from mnmt.support.errors import MnmtError

_UNSAID = {("beam", 5), ("length_penalty", 1.0)}  # a stored digest leaves these out


class Outputs:
    """Without `json`, each model's scores go into its own folder, as soon as it has them."""

    def __init__(self, json: Path | None, tables: Sequence[Path], valid: bool) -> None:
        self._json = json
        self._tables = tables
        self._stem = "scores-valid" if valid else "scores"
        self._contents: list[dict[str, Any]] = []  # of each model's scores file
        self._written: list[Path] = []

    def check(self, models: Sequence[Path], inputs: Sequence[Path | None]) -> None:
        """Before any decoding: refuses an output that cannot be written, or that would replace an input."""
        for path in self._named():
            storage.check_output_file(path, inputs)
        for path in self._tables:
            format_of(path)
        if len({path.resolve() for path in self._named()}) < len(self._named()):
            raise MnmtError("--json and each --output need a file of their own")
        if self._json is None:
            try:
                for model in models:
                    storage.check_output_file(model / f"{self._stem}.json")
            except MnmtError as error:
                raise MnmtError(f"{error}. Name a file for the scores with --json.") from None

    def add_model(self, model: Path, scores: Scores, tasks: Sequence[Task]) -> None:
        """Takes one model's scores. Given translations have no folder of their own, so only `json` keeps theirs."""
        texts = list(dict.fromkeys(str(path) for task in tasks for path in task.paths))
        content = {"model": str(model), "files": texts, "measurement": _measurement(scores), **scores.as_json()}
        self._contents.append(content)
        if self._json is None and scores.decoding is not None:
            stem = f"{self._stem}-through-{scores.pivot}" if scores.pivot else self._stem
            self._written.append(_write_beside_model(model, stem, content))

    def finish(self, comparison: Comparison) -> Evaluation:
        """Writes the files that the user named."""
        if self._json is not None and comparison.is_one_model:
            storage.write_json(self._json, "scores", self._contents[0])
        elif self._json is not None:
            contents = iter(self._contents)
            content = {
                "baseline": comparison.baseline,
                "results": [dataclasses.asdict(result) for result in comparison.results],
                "systems": {system.name: [next(contents) for _ in seeds] for system, seeds in comparison.systems},
            }
            storage.write_json(self._json, "comparison", content)
        evaluation = Evaluation(comparison, files=list(dict.fromkeys([*self._written, *self._named()])))
        for path in self._tables:
            evaluation.write(path)
        return evaluation

    def _named(self) -> list[Path]:
        return [path for path in (self._json, *self._tables) if path is not None]


def _measurement(scores: Scores) -> str:
    """A digest of what was measured and how. It leaves out the weights, since a folder's scores follow its model."""
    directions = [
        [each.test_set, each.source, each.target, each.text_digest, _without_version(each.bleu_signature)]
        for each in scores.directions
    ]
    decoding = {key: value for key, value in scores.settings().items() if (key, value) not in _UNSAID}
    return json_digest([directions, decoding, scores.pivot, scores.precision])


def _write_beside_model(folder: Path, stem: str, content: dict[str, Any]) -> Path:
    """Under the usual name; or, if that holds another measurement, under a name of this measurement's own."""
    usual = folder / f"{stem}.json"
    own = folder / f"{stem}-{content['measurement'][:8]}.json"
    # Two commands must not both find the usual name free. The folder's own lock is held for as long as it trains.
    with storage.exclusively(folder / ".scores", wait=True):
        path = usual if not own.exists() and _may_replace(usual, content) else own
        storage.write_json(path, "scores", content)
    return path


def _may_replace(path: Path, content: dict[str, Any]) -> bool:
    if not path.exists():
        return True
    try:
        stored = storage.read_json(path, "scores")
        if "measurement" in stored:
            return stored["measurement"] == content["measurement"]
        return _described(stored) == _described(content)
    except (MnmtError, KeyError, TypeError, ValueError):  # a file that cannot be understood is left alone
        return False


def _described(content: dict[str, Any]) -> list[Any]:
    """All that a file from before the `measurement` key says of what it measured."""
    directions = [
        [each["source"], each["target"], each["sentences"], _without_version(each["bleu_signature"])]
        for each in content["directions"]
    ]
    decoding = {key: content[key] for key in DecodingSettings.model_fields if key in content}
    return [directions, sorted(content["files"]), decoding, content["pivot"], content.get("precision", "fp32")]


def _without_version(signature: str) -> str:
    return re.sub(r"\|version:[^|]*", "", signature)
