"""Finds the methods that there are, and joins those that a stage has chosen."""

import contextlib
import importlib
import inspect
import pkgutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import AfterValidator, NonNegativeFloat, SerializerFunctionWrapHandler, create_model, model_serializer
from torch import Tensor

from mnmt.support.errors import MnmtError
from mnmt.support.settings import advice
from mnmt.training.batch import Batch
from mnmt.training.method import Method
from mnmt.training.objectives import CrossConST, CrossEntropy
from mnmt.training.passes import FIGURES, Objective, OutputLayer, Pass, Result, States
from mnmt.training.stage import Stage

# The keys that decide which examples a position stands for, and which parameters have a gradient.
_LAYOUT = ("corpora", "denoising", "batch_tokens", "seed", "freeze")


def _find() -> dict[str, type[Method]]:
    """In the order of their names, which is also the order in which they rewrite an example."""
    found: dict[str, type[Method]] = {"ce": CrossEntropy, "crossconst": CrossConST}
    for file in pkgutil.iter_modules(importlib.import_module("mnmt.methods").__path__):
        if not file.name.startswith("_"):
            module = importlib.import_module(f"mnmt.methods.{file.name}")
            if not hasattr(module, "METHOD"):
                raise MnmtError(
                    f"{module.__file__} sets no METHOD. Set it, or start the file's name with an underscore"
                )
            found[file.name] = module.METHOD
    _refuse_shared_keys(found)
    return dict(sorted(found.items()))


def _refuse_shared_keys(found: Mapping[str, type[Method]]) -> None:
    """All keys of a stage lie in one table."""
    owners: dict[str, type] = dict.fromkeys(Stage.model_fields, Stage)
    for name, kind in found.items():
        for keys in (each for each in kind.Keys.__mro__ if issubclass(each, Stage)):
            for key in inspect.get_annotations(keys).keys() & keys.model_fields.keys():
                if owners.setdefault(key, keys) is not keys:
                    raise MnmtError(f"the method {name} declares the key {key}, which a stage has already. Rename it")


KNOWN = _find()


def names(chosen_by: str) -> list[str]:
    """Of the objectives, of the terms, or of the methods that a key turns on."""
    return [name for name, kind in KNOWN.items() if kind.chosen_by == chosen_by]


def keys_of(some: Iterable[str]) -> set[str]:
    """The keys of a stage that are there for the methods of these names."""
    kinds = [KNOWN[name] for name in some]
    return {key for kind in kinds for key in (*kind.reads, *kind.Keys.model_fields.keys() - Stage.model_fields.keys())}


def _one_of(chosen_by: str) -> AfterValidator:
    def check(name: str) -> str:
        if name not in names(chosen_by):
            raise ValueError(f"unknown name; {advice(name, names(chosen_by), 'names')}")
        return name

    return AfterValidator(check)


class _Stored(Stage):
    @model_serializer(mode="wrap")
    def _without_idle_keys(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """So a run opens where a method that it has no use for is missing."""
        idle = keys_of(KNOWN) - keys_of(name for name in KNOWN if _is_chosen(name, self))
        fields = type(self).model_fields
        idle = {key for key in idle - Stage.model_fields.keys() if getattr(self, key) == fields[key].default}
        return {key: value for key, value in dump(self).items() if key not in idle}


if TYPE_CHECKING:
    RecipeStage = Stage
else:
    #: A stage as a recipe has it, with the keys of every method.
    RecipeStage = create_model(
        "RecipeStage",
        __base__=(_Stored, *dict.fromkeys(kind.Keys for kind in KNOWN.values())),
        __module__=__name__,
        objective=(Annotated[str, _one_of("objective")], "ce"),
        terms=(dict[Annotated[str, _one_of("terms")], NonNegativeFloat], {}),
    )


def _is_chosen(name: str, stage: Stage) -> bool:
    if KNOWN[name].chosen_by == "objective":
        return stage.objective == name
    if KNOWN[name].chosen_by == "terms":
        return bool(stage.terms.get(name))
    return getattr(stage, name, None) is not None


class Methods:
    """Those that one stage has chosen. Its objective is one of them."""

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self._by_name = {name: kind(stage) for name, kind in KNOWN.items() if _is_chosen(name, stage)}
        self._terms = {name: method for name, method in self._by_name.items() if method.chosen_by == "terms"}
        self.translating = _with_terms(self._by_name[stage.objective], self._terms)
        self.denoising = _with_terms(CrossEntropy(stage), self._terms)
        self.figures = list(dict.fromkeys((*FIGURES, *self.translating.figures)))
        self.batches_by_target = any(method.batches_by_target for method in self)
        #: A stage may have this key from [training], and no use for it.
        self.teacher = stage.teacher if any("teacher" in method.reads for method in self) else None

    def __iter__(self) -> Iterator[Method]:
        return iter(self._by_name.values())

    @property
    def passes(self) -> list[Pass]:
        """Those of the stage's costliest batches."""
        return list((self.denoising if self.stage.denoising == 1 else self.translating).passes.values())

    @property
    def is_plain(self) -> bool:
        """Whether the stage only translates, by cross-entropy alone."""
        return list(self._by_name) == ["ce"] and not self.stage.denoising

    @property
    def is_for_zero_shot(self) -> bool:
        """Whether supervised scores cannot see the stage's gain. Denoising beside translation is such a method too."""
        return any(method.is_for_zero_shot for method in self) or 0 < self.stage.denoising < 1

    def described(self) -> str:
        """What the stage trains, in words."""
        parts = [self.stage.objective] if self.stage.denoising < 1 else []
        if self.stage.denoising > 0:
            parts.append("denoising")
        first, *others = [*parts, *(name for name in self._by_name if name != self.stage.objective)]
        return f"{first} with {' and '.join(others)}" if others else first

    @property
    def around_backward(self) -> Callable[[Batch], contextlib.AbstractContextManager[None]] | None:
        """That of each method, or None if none has one."""
        methods = [method for method in self if type(method).around_backward is not Method.around_backward]

        @contextlib.contextmanager
        def around(batch: Batch) -> Iterator[None]:
            with contextlib.ExitStack() as stack:
                for method in methods:
                    stack.enter_context(method.around_backward(batch))
                yield

        return around if methods else None

    def state(self) -> dict[str, Tensor]:
        """For the checkpoint, with each method's name in front of its tensors' names."""
        return {f"{name}.{key}": x for name, method in self._by_name.items() for key, x in method.state().items()}

    def restore(self, tensors: Mapping[str, Tensor], saved_with: Stage) -> None:
        """From a checkpoint's tensors. A method whose settings or batches have changed since then starts afresh."""
        is_batched_alike = Methods(saved_with).batches_by_target == self.batches_by_target
        for name, method in self._by_name.items():
            keys = {*keys_of([name]), *_LAYOUT}
            is_same = is_batched_alike and saved_with.model_dump(include=keys) == self.stage.model_dump(include=keys)
            own = {key.removeprefix(f"{name}."): x for key, x in tensors.items() if key.startswith(f"{name}.")}
            method.restore(own if is_same else {})


def _with_terms(objective: Method, terms: Mapping[str, Method]) -> Objective:
    """An objective and its weighted terms. A pass that several of them ask for by one name is run once."""
    passes = objective.passes()
    translation = passes["translation"]
    for term in terms.values():
        for name, wanted in term.passes().items():
            known = passes.get(name) or _after(translation, wanted)
            passes[name] = known._replace(
                gradient=known.gradient or wanted.gradient, decodes=known.decodes or wanted.decodes
            )

    def loss(states: Mapping[str, States], output: OutputLayer) -> Result:
        result = objective.loss(states, output)
        if set(result.figures) != set(objective.figures):
            name = type(objective).__name__
            raise TypeError(f"{name} declares the figures {objective.figures}, but returned {tuple(result.figures)}")
        values = {name: term.loss(states, output).loss for name, term in terms.items()}
        total = result.loss
        for name, value in values.items():
            total = total + objective.stage.terms[name] * value
        return Result(total, {**result.figures, **values})

    return Objective(passes, loss, figures=(*objective.figures, *terms))


def _after(translation: Pass, wanted: Pass) -> Pass:
    """A term compares its passes with the one that translates, so they start from the pair as that pass reads it."""
    return wanted._replace(read=lambda example: wanted.read(translation.read(example)))
