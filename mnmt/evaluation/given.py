"""Another system's translations, which are given as a file for each direction."""

import re
from collections.abc import Sequence
from pathlib import Path

from mnmt.data.formats.aligned import pair_up
from mnmt.data.formats.reader import READERS
from mnmt.data.text import read_lines, suffix_of
from mnmt.evaluation.saved import Translation
from mnmt.evaluation.sets import Task
from mnmt.support.errors import MnmtError

PLACEHOLDER = re.compile(r"\{(pair|first|second|lang|other|set)\}")


def is_given(path: Path) -> bool:
    """Whether this names translations, and not a model's folder."""
    return path.is_file() or (not path.exists() and PLACEHOLDER.search(str(path)) is not None)


def read_given(pattern: Path, tasks: Sequence[Task]) -> list[Translation]:
    """One for each task."""
    files: dict[Path, Task] = {}
    for task in tasks:
        other = files.setdefault(_file_of(pattern, task), task)
        if other.direction != task.direction:
            raise MnmtError(
                f"{pattern} is one file for both {other.direction} and {task.direction}. Choose one, as in "
                f"--directions {other.direction}, or put {{pair}} where the files' names have the direction"
            )
        if other is not task:
            raise MnmtError(
                f"{pattern} is one file for both {other.test_set} and {task.test_set}. Choose one, as in "
                f"--sets {other.test_set}, or put {{set}} where the files' names have the test set"
            )
    if missing := {path: task for path, task in files.items() if not path.is_file()}:
        path, task = next(iter(missing.items()))
        lacking = {each.direction for each in missing.values()}
        whole = ",".join(dict.fromkeys(each.direction for each in tasks if each.direction not in lacking))
        advice = f". To score only what has its files, give --directions {whole}" if whole else ""
        raise MnmtError(f"there is no {path}, for {task.direction} of {task.test_set}{advice}")
    return [_read(path, task) for path, task in files.items()]


def _file_of(pattern: Path, task: Task) -> Path:
    """The placeholders mean what they do in a corpus, for the file in the target's language."""
    texts = {"pair": task.direction, "set": task.test_set}
    texts |= {"first": task.source, "other": task.source, "second": task.target, "lang": task.target}
    return Path(PLACEHOLDER.sub(lambda match: texts[match[1]], str(pattern)))


def _read(path: Path, task: Task) -> Translation:
    if suffix_of(path) in READERS:  # such a file may hold the source or the references too
        raise MnmtError(f"{path} is named as a table or as markup. Give plain text, with a translation on each line")
    source = f"the source of {task.direction} in {task.test_set}"
    lines = [line for line, _ in pair_up(read_lines(path), task.lines, (path, source))]
    lines += [""] * (len(task.lines) - len(lines))  # the source may end in blank lines
    return Translation(lines=lines, warnings=[], cut_lines=[], path=path)
