"""What a stage can add to any objective, each with a weight. A file here is one term, and a recipe gives its name.

A new one is a file that sets `TERM` to a subclass of `_base.Term`. Nothing else has to know of it.
"""

import importlib
import pkgutil
from collections.abc import Mapping
from typing import TYPE_CHECKING

from mnmt.training import objectives
from mnmt.training.objectives._base import Objective, OutputLayer, Pass, Result, States
from mnmt.training.terms._base import Term

if TYPE_CHECKING:
    from mnmt.training.stage import Stage

NAMES = sorted(module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_"))


def check_name(name: str) -> str:
    """For pydantic: the name, if it is a term's."""
    if name not in NAMES:
        raise ValueError(f"Input should be one of {', '.join(map(repr, NAMES))}")
    return name


def objective_with_terms(name: str, stage: "Stage") -> Objective:
    """The objective of that name, plus the stage's terms."""
    objective = objectives.named(name)(stage)
    added = {term: _named(term)(stage) for term in NAMES if stage.terms.get(term)}
    return _Sum(objective, added) if added else objective


def _named(name: str) -> type[Term]:
    return importlib.import_module(f"{__name__}.{name}").TERM


def _after(translation: Pass, wanted: Pass) -> Pass:
    """A term compares its passes with the one that translates, so they start from the pair as that pass reads it."""
    return wanted._replace(read=lambda example: wanted.read(translation.read(example)))


class _Sum(Objective):
    """An objective and its weighted terms. A pass that several of them ask for by one name is run once."""

    def __init__(self, objective: Objective, added: Mapping[str, Term]) -> None:
        super().__init__(objective.stage)
        self.objective = objective
        self.added = added
        self.terms = (*objective.terms, *added)

    def passes(self) -> dict[str, Pass]:
        passes = self.objective.passes()
        translation = passes["translation"]
        for term in self.added.values():
            for name, wanted in term.passes().items():
                known = passes.get(name) or _after(translation, wanted)
                passes[name] = known._replace(
                    gradient=known.gradient or wanted.gradient,
                    decodes=known.decodes or wanted.decodes,
                )
        return passes

    def __call__(self, states: Mapping[str, States], output: OutputLayer) -> Result:
        result = self.objective(states, output)
        values = {name: term(states, output) for name, term in self.added.items()}
        loss = result.loss
        for name, value in values.items():
            loss = loss + self.stage.terms[name] * value
        return Result(loss, {**result.terms, **values})
