"""The rows of a comparison.

A system is one model, or several seeds of one, perhaps through a pivot language. Or it is given as translations.
"""

import collections
import dataclasses
import glob
import itertools
import os
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import NamedTuple

from mnmt.evaluation.given import PLACEHOLDER, is_given
from mnmt.evaluation.names import short_names
from mnmt.model.folder import read_card
from mnmt.support.errors import MnmtError


@dataclasses.dataclass(frozen=True)
class System:
    """`models` has a folder for each seed; or, if the system `is_given`, a pattern for each seed's translations."""

    name: str
    models: tuple[Path, ...]
    pivot: str | None
    is_given: bool = False


class Origin(NamedTuple):
    """How a model was made. Models of one `experiment` differ in nothing but their seed."""

    experiment: Hashable
    seed: int | None


@dataclasses.dataclass(frozen=True)
class _Argument:
    """The parts of `NAME=MODEL@PIVOT`."""

    name: str | None
    model: Path
    pivot: str | None


def find_systems(
    arguments: Sequence[str | os.PathLike[str]], pivot: str | None, origin_of: Callable[[Path], Origin]
) -> list[System]:
    """Each string is `[NAME=]MODEL[@PIVOT]`, where MODEL may be a glob. `pivot` is for those that name none.

    Models of one name are the seeds of one system. So are unnamed models of one experiment. A file of translations, or
    a pattern for such files, may stand for a model.
    """
    if not arguments:
        raise MnmtError("there is no model to evaluate")
    groups = _group([each for text in arguments for each in _parse(text)], origin_of)

    by_folder = short_names(_absolute(group[0].model) for group in groups if group[0].name is None)
    systems: dict[str, System] = {}
    for group in groups:
        first = group[0]
        name = first.name or by_folder[_absolute(first.model)]
        if first.name is None and first.pivot is not None:
            name += f" through {first.pivot}"
        _check_seeds(name, group)
        if name in systems:
            raise MnmtError(f"two systems are called {name!r}; give them names, as in NAME={first.model}")
        models = tuple(each.model for each in group)
        if is_given(first.model):
            systems[name] = System(name, models, pivot=None, is_given=True)
        else:
            systems[name] = System(name, models, first.pivot or pivot)
    return list(systems.values())


def find_baseline(systems: Sequence[System], baseline: str | os.PathLike[str]) -> System:
    """By its name, or else by the folder of one of its models."""
    if len(systems) < 2:
        raise MnmtError("--baseline needs a second system to compare with; give the baseline as a MODEL too")
    folder = Path(baseline).expanduser().resolve()
    by_name = [system for system in systems if system.name == baseline]
    by_folder = [system for system in systems if folder in map(Path.resolve, system.models)]
    by_folder.sort(key=lambda system: system.pivot is not None)
    if not by_name and not by_folder:
        names = ", ".join(repr(system.name) for system in systems)
        raise MnmtError(f"--baseline {baseline} is none of the systems, which are {names}")
    return [*by_name, *by_folder][0]


def _group(arguments: Sequence[_Argument], origin_of: Callable[[Path], Origin]) -> list[list[_Argument]]:
    """Two runs with one recipe and one seed differ in something that no recipe shows, so they are kept apart."""
    groups: dict[Hashable, list[_Argument]] = {}
    repeats: collections.Counter[Hashable] = collections.Counter()
    for argument in arguments:
        given = is_given(argument.model)
        if not given:
            read_card(argument.model)  # raises unless it is a model
        elif argument.pivot is not None:
            raise MnmtError(f"{argument.model} is translated already, so it takes no @{argument.pivot}")
        key: Hashable = argument.name
        if key is None:
            origin = Origin(argument.model, seed=None) if given else origin_of(argument.model)
            repeats[origin, argument.pivot] += 1
            key = (origin.experiment, argument.pivot, repeats[origin, argument.pivot])
        groups.setdefault(key, []).append(argument)
    return list(groups.values())


def _parse(argument: str | os.PathLike[str]) -> list[_Argument]:
    """A folder's own name may hold = or @, so the first reading that names something is taken."""
    if not isinstance(argument, str):
        return [_Argument(name=None, model=Path(argument).expanduser(), pivot=None)]
    name, _, unnamed = argument.partition("=")
    for label, rest in ((None, argument), (name or None, unnamed)):
        model, _, language = rest.rpartition("@")
        for pattern, pivot in ((rest, None), (model, language or None)):
            if paths := _paths(pattern):
                return [_Argument(name=label, model=path, pivot=pivot) for path in paths]
    raise MnmtError(f"{argument} is not a model, nor translations: there is no such folder or file")


def _paths(pattern: str) -> list[Path]:
    """A placeholder stays as it is, if some file fits it. A glob in the folders before it is expanded."""
    if not pattern:
        return []
    path = Path(pattern).expanduser()
    if path.exists():
        return [path]
    if not PLACEHOLDER.search(pattern):
        return sorted(map(Path, glob.glob(str(path))))  # noqa: PTH207 (Path.glob takes no absolute pattern)
    folders = Path(*itertools.takewhile(lambda part: not PLACEHOLDER.search(part), path.parts))
    rest = path.relative_to(folders)
    fitting = PLACEHOLDER.sub("?*", glob.escape(str(rest)))
    return [folder / rest for folder in _paths(str(folders)) if any(folder.glob(fitting))]


def _absolute(model: Path) -> Path:
    """Links are not followed, since the user knows a model by the name that was typed."""
    return Path(os.path.normpath(model.absolute()))


def _check_seeds(name: str, group: Sequence[_Argument]) -> None:
    if len({each.pivot for each in group}) > 1:
        raise MnmtError(f"the models called {name!r} are seeds of one system, so they must have the same @PIVOT")
    if len({is_given(each.model) for each in group}) > 1:
        raise MnmtError(f"a model and a file of translations are both called {name!r}; give each a name of its own")
    folders = [each.model.resolve() for each in group]
    for each in group:
        if folders.count(each.model.resolve()) > 1:
            raise MnmtError(f"{each.model} is given twice, and would count as two seeds")
