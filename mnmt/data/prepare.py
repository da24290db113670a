"""Turns text into prepared data: it checks and cleans the files, learns a vocabulary, and encodes them."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from mnmt.data import cleaning, new_languages, new_pieces
from mnmt.data.cleaning import Judged
from mnmt.data.codes import closest
from mnmt.data.corpus import (
    FEWEST_PIECES,
    CleanSettings,
    Corpus,
    DataSettings,
    Monolingual,
    find_bitexts,
    find_texts,
    training_files,
    training_sources,
)
from mnmt.data.languages import look_swapped
from mnmt.data.learning import learn_vocabulary, sample_sentences
from mnmt.data.prepared import MANIFEST, Manifest, PreparedData
from mnmt.data.sources import Bitext, Text, name_files, require_files
from mnmt.data.text import changed_texts, digest
from mnmt.data.vocabulary import Vocabulary
from mnmt.data.writer import Writer
from mnmt.support import storage
from mnmt.support.errors import MnmtError
from mnmt.support.settings import changes, with_defaults
from mnmt.support.terminal import console, progress_bar

_FREE = {"folder", "test"}  # the text may move, and the test sets change, without effect on prepared data
_JUDGED_FOR_ORDER = 50  # pairs


def prepare_data(
    settings: DataSettings,
    folder: Path,
    vocabulary: Vocabulary | None = None,
    *,
    tags_source: bool = True,
    may_grow: bool = False,
    teacher: Vocabulary | None = None,
) -> None:
    """Prepares `folder`, or checks that it was prepared from these settings and files.

    A given vocabulary needs a tag for each target's language, and with `tags_source` for each source's too. It gains
    the tags and the pieces of `settings.new_languages`. With `may_grow` it also gains a piece for whatever the training
    text has and it lacks, or, if there is a `teacher`, the pieces that the teacher gained in that way. A row that would
    still have `<unk>` is left out.
    """
    if folder.exists():
        _check_unchanged(PreparedData(folder), settings, vocabulary)
        return
    require_files(training_files(settings))
    train = find_bitexts(settings.train, settings.folder)
    valid = find_bitexts(settings.valid, settings.folder)
    texts = find_texts(settings.monolingual, settings.folder)
    taught: list[Bitext | Text] = [*train, *texts]
    languages = sorted({language for source in taught for language in source.languages})
    if vocabulary is None:
        _check_languages(settings, languages)
    else:
        tagged = tagged_languages([*settings.train, *settings.monolingual], tags_source)
        vocabulary = new_languages.with_tags(vocabulary, settings.new_languages, tagged)
        _check_tags(settings, vocabulary, tags_source)
    for bitext in [*train, *valid]:
        _warn_of_swapped_sides(bitext)
    tested = _test_fingerprints(settings)
    unseen = cleaning.fingerprints(valid) | tested if settings.clean.overlap else set()

    with progress_bar() as bar, storage.replacing(folder) as partial, contextlib.ExitStack() as stack:
        partial.mkdir()
        advance = functools.partial(bar.advance, bar.add_task("checking files", total=len(taught)))
        taught_files = stack.enter_context(cleaning.judge(taught, settings.clean, unseen, partial, advance))
        valid_files = stack.enter_context(cleaning.judge(valid, CleanSettings(), set(), partial))
        for source, files in zip([*taught, *valid], [*taught_files, *valid_files], strict=True):
            _refuse_empty(source, files)

        added_pieces = 0
        if vocabulary is None:
            sample = sample_sentences(_each_once(taught_files), settings)
            vocabulary = learn_vocabulary(sample, languages, settings, partial)
            settings = with_defaults(settings, vocab_size=settings.vocab_size or max(len(vocabulary), FEWEST_PIECES))
        else:
            if settings.new_languages:
                vocabulary = new_languages.with_pieces(vocabulary, settings.new_languages, _each_once(taught_files))
            if may_grow:
                size = len(vocabulary)
                vocabulary = _grown(vocabulary, teacher, _each_once(taught_files))
                added_pieces = len(vocabulary) - size
        vocabulary.save(partial)

        total = sum(len(judged) for files in taught_files + valid_files for judged in files)
        advance = functools.partial(bar.advance, bar.add_task("encoding", total=total))
        writer = Writer(partial, vocabulary, settings, advance)
        for bitext, files in zip(train, taught_files[: len(train)], strict=True):
            writer.add_bitext("train", bitext, files)
        for bitext, files in zip(valid, valid_files, strict=True):
            writer.add_bitext("valid", bitext, files)
        for text, files in zip(texts, taught_files[len(train) :], strict=True):
            writer.add_text(text, files)
        manifest = Manifest(
            settings=settings.model_dump(mode="json", exclude=_FREE),
            token_type=writer.token_type,
            shards=writer.shards,
            monolingual=writer.text_shards,
            added_pieces=added_pieces,
            test_sha256=list(_test_digests(settings).values()),
        )
        storage.write_json(partial / MANIFEST, "data", manifest.model_dump())


def _grown(vocabulary: Vocabulary, teacher: Vocabulary | None, shards: Sequence[Judged]) -> Vocabulary:
    """A student must have its teacher's pieces, and no others."""
    if teacher is None:
        return new_pieces.for_unknown_text(vocabulary, shards)
    has_gained_pieces = len(teacher) > len(vocabulary) and teacher.controls == vocabulary.controls
    return teacher if has_gained_pieces and teacher.extends(vocabulary) else vocabulary


def _each_once(sources: Sequence[Sequence[Judged]]) -> list[Judged]:
    """The shards of all sources. A file that is named twice counts once."""
    firsts: dict[Bitext | Text, Judged] = {}
    for judged in itertools.chain.from_iterable(sources):
        firsts.setdefault(judged.shard, judged)
    return list(firsts.values())


def tagged_languages(corpora: Iterable[Corpus | Monolingual], tags_source: bool) -> list[str]:
    """The languages of these corpora that need a tag: the targets, and with `tags_source` the sources too."""
    languages: set[str] = set()
    for corpus in corpora:
        if isinstance(corpus, Corpus) and not corpus.both_ways and not tags_source:
            languages.update(pair.split("-")[1] for pair in corpus.all_pairs)
        else:
            languages.update(corpus.all_languages)
    return sorted(languages)


def _check_languages(settings: DataSettings, languages: Sequence[str]) -> None:
    """For a new vocabulary. A validation set in an unknown language is an error."""
    for bitext in find_bitexts(settings.valid, settings.folder):
        if not set(bitext.languages) <= set(languages):
            raise MnmtError(
                f"data.valid has {bitext.first}-{bitext.second}, but data.train has only {', '.join(languages)}"
            )
    _warn_of_unknown_targets(settings, lambda code: code in languages or bool(closest(code, languages)), "data.train")


def _check_tags(settings: DataSettings, vocabulary: Vocabulary, tags_source: bool) -> None:
    """For an initial model's vocabulary."""
    corpora: list[Corpus | Monolingual] = [*settings.train, *settings.valid, *settings.monolingual]
    for corpus in corpora:
        for language in tagged_languages([corpus], tags_source):
            try:
                vocabulary.tag(language)
            except MnmtError as error:
                message = f"[data] does not suit initial_model: {error}"
                if language not in settings.new_languages:
                    message += f". To add it, write [data.new_languages.{language}] in the recipe"
                if not tags_source and _is_target_only_on_the_way_back(language, corpus):
                    message += f". If {language} is only a source, give its corpus both_ways = false"
                raise MnmtError(message) from None
    _refuse_shared_tags(tagged_languages([*settings.train, *settings.monolingual], tags_source), vocabulary)
    _warn_of_unknown_targets(settings, vocabulary.knows, "initial_model")


def _refuse_shared_tags(languages: Sequence[str], vocabulary: Vocabulary) -> None:
    """Such as pt_BR and pt_PT, where the model has only pt. It would learn them as one language."""
    for pair in itertools.permutations(languages, 2):
        if not vocabulary.names(pair[0]) and vocabulary.tag(pair[0]) == vocabulary.tag(pair[1]):
            raise MnmtError(
                f"initial_model has one tag for {pair[0]} and {pair[1]}. If they are one language, give them one code. "
                f"To keep them apart, write [data.new_languages.{pair[0]}] in the recipe"
            )


def _is_target_only_on_the_way_back(language: str, corpus: Corpus | Monolingual) -> bool:
    return isinstance(corpus, Corpus) and not any(pair.endswith(f"-{language}") for pair in corpus.all_pairs)


def _warn_of_unknown_targets(settings: DataSettings, knows: Callable[[str], bool], owner: str) -> None:
    """A test set may have an unknown language as its source."""
    targets = tagged_languages(settings.test, tags_source=False)
    if unknown := ", ".join(language for language in targets if not knows(language)):
        console.print(f"warning: {owner} has no {unknown}, so data.test cannot be scored into it")


def _warn_of_swapped_sides(bitext: Bitext) -> None:
    """Without a header that mnmt can read, nothing but the recipe says which column has which language."""
    if bitext.key == "files":
        return
    pairs = list(itertools.islice(bitext, _JUDGED_FOR_ORDER))
    if len(pairs) == _JUDGED_FOR_ORDER and look_swapped(pairs, bitext.first, bitext.second):
        console.print(
            f"warning: in {name_files(bitext.paths)}, what is read as {bitext.first} looks like {bitext.second}, and "
            "the other way round. If so, give the corpus columns = [2, 1], or [3, 2] where a score comes first."
        )


def _test_fingerprints(settings: DataSettings) -> set[bytes]:
    """Training does not need the test sets, so one that cannot be read yet is only a warning."""
    keys: set[bytes] = set()
    problems = []
    for bitext in find_bitexts(settings.test, settings.folder):
        try:
            require_files(bitext.paths)
            keys |= cleaning.fingerprints([bitext])
        except MnmtError as error:
            problems.append(error)
    if problems:
        console.print(f"warning: data.test cannot be scored as it is, nor kept out of the training text: {problems[0]}")
    return keys


def _test_digests(settings: DataSettings) -> dict[Path, str]:
    """Of the files that can be read."""
    paths = [path for bitext in find_bitexts(settings.test, settings.folder) for path in bitext.paths]
    digests = {}
    for path in dict.fromkeys(paths):
        with contextlib.suppress(MnmtError):
            digests[path] = digest(path)
    return digests


def _refuse_empty(source: Bitext | Text, files: Sequence[Judged]) -> None:
    """Before the vocabulary is learnt, which may take long."""
    if any(all(map(str.strip, row)) for judged in files for row in judged):
        return
    for judged in files:
        cleaning.report(judged, judged.left_out())
    what = "pair of sentences" if isinstance(source, Bitext) else "sentence"
    keys = sorted({f"data.clean.{key}" for judged in files for key in judged.left_out()})
    cleaned = f" that data.clean keeps. To keep more, set {' or '.join(keys)} to false" if keys else ""
    raise MnmtError(f"there is no {'-'.join(source.languages)} {what} in {name_files(source.paths)}{cleaned}")


def _check_unchanged(data: PreparedData, settings: DataSettings, vocabulary: Vocabulary | None) -> None:
    manifest = data.manifest
    free = _FREE if settings.vocab_size else {*_FREE, "vocab_size"}
    changed = changes(manifest.settings, settings, data.folder / MANIFEST, path="data", free=free)
    if not changed:
        stored = [shard.sha256 for shard in manifest.shards if shard.sha256]
        stored += [shard.digests for shard in manifest.monolingual]
        for source, digests in zip(training_sources(settings), stored, strict=True):
            changed += changed_texts(source.paths, digests)
    if vocabulary is not None:
        is_whole = bool(settings.new_languages) or len(data.vocabulary) == len(vocabulary) + manifest.added_pieces
        if not (is_whole and data.vocabulary.extends(vocabulary)):
            changed.append("the vocabulary of initial_model")
    if changed:
        out = data.folder.parent
        raise MnmtError(
            f"{out} holds another run, with other data or another vocabulary. Changed: "
            f"{'; '.join(dict.fromkeys(changed))}. Choose another output folder."
        )
    checked = manifest.test_sha256
    if checked is None or not settings.clean.overlap:
        return
    if new := [path for path, sha256 in _test_digests(settings).items() if sha256 not in checked]:
        console.print(
            f"warning: {name_files(new)} came into data.test after the data was prepared, "
            "so the training text was not checked for overlap with it"
        )
