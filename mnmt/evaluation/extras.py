"""Columns that a table of averages can have beside its scores."""

import csv
import dataclasses
import functools
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from mnmt.data.text import read_lines
from mnmt.evaluation.sets import Task
from mnmt.evaluation.systems import System
from mnmt.mining.embedding.encoders import Embeddings, load_encoder
from mnmt.mining.embedding.similarity import accuracies
from mnmt.support.errors import MnmtError


@dataclasses.dataclass(frozen=True)
class Extra:
    """One column. A system without a cell has an empty one."""

    title: str
    cells: Mapping[str, float | str]  # by the system's name
    test_set: str | None = None  # None: it stands in every set's table
    note: str | None = None  # for under the tables


def similarity_columns(systems: Sequence[System], tasks: Sequence[Task], device: torch.device) -> list[Extra]:
    """One for each test set. A pivot changes no encoding, so a system with one has no cell, nor has a given one."""
    names = list(dict.fromkeys(task.test_set for task in tasks))
    cells: dict[str, dict[str, float]] = {name: {} for name in names}
    for system in systems:
        if system.pivot is None and not system.is_given:
            seeds = [_similarity(model, tasks, device) for model in system.models]
            for name in names:
                cells[name][system.name] = statistics.fmean(seed[name] for seed in seeds)
    note = "Similarity search is how often a sentence's nearest, by max-pooled encoder states, is its translation."
    return [Extra("Similarity search, %", cells[name], test_set=name, note=note) for name in names]


def _similarity(model: Path, tasks: Sequence[Task], device: torch.device) -> dict[str, float]:
    """For each test set, the mean over its directions, as `mnmt similarity` measures each."""
    encoder = load_encoder(str(model), device, "fp32", pooling="max", tag=None)

    @functools.cache  # a multi-way set has each language's lines in many directions
    def embed(lines: tuple[str, ...], language: str) -> Embeddings:
        return encoder.of(language).embed(lines, language)

    found: dict[str, list[float]] = {}
    for task in tasks:
        texts = {task.source: task.sentences(task.lines), task.target: task.sentences(task.references)}
        embeddings = {language: embed(tuple(lines), language) for language, lines in texts.items()}
        found.setdefault(task.test_set, []).append(accuracies(texts, embeddings, device)[task.source, task.target])
    return {name: statistics.fmean(values) for name, values in found.items()}


def cost_column(seconds: Mapping[System, Sequence[float | None]]) -> Extra:
    """From the seconds of an update of each system's seeds. The first system that has them all is the unit."""
    means = {
        system.name: statistics.fmean(each for each in seeds if each is not None)
        for system, seeds in seconds.items()
        if system.pivot is None and None not in seeds
    }
    if not means:
        raise MnmtError("--cost reads seconds_per_update from a stage's log.jsonl, which none of the models has")
    unit, unit_seconds = next(iter(means.items()))
    note = f"The cost of an update is its mean time in training, over the {unit_seconds:.3g} s of {unit}."
    return Extra("Cost of an update", {name: mean / unit_seconds for name, mean in means.items()}, note=note)


def read_columns(path: Path, systems: Sequence[System]) -> list[Extra]:
    """From a CSV file with a header, in which each row begins with a system's name."""
    try:
        rows = [[cell.strip() for cell in row] for row in csv.reader(read_lines(path), strict=True)]
    except csv.Error as error:
        raise MnmtError(f"{path} is not valid CSV: {error}") from None
    header, *body = [row for row in rows if any(row)] or [[]]
    if len(header) < 2:
        raise MnmtError(f"{path} needs a header with commas, such as Model,Published BLEU")
    for row in body:
        if len(row) != len(header):
            raise MnmtError(f"{path}: the row of {row[0]!r} has {len(row)} cells, but the header has {len(header)}")
    named = [row[0] for row in body]
    if twice := [name for name in named if named.count(name) > 1]:
        raise MnmtError(f"{path} has two rows for {twice[0]!r}")
    known = [system.name for system in systems]
    if set(named).isdisjoint(known):
        raise MnmtError(f"no row of {path} begins with a system's name. They are {', '.join(map(repr, known))}")
    return [Extra(title, {row[0]: row[place] for row in body}) for place, title in enumerate(header) if place]
