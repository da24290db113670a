"""A recipe's `[data]` table, and the files that it names."""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat, PositiveInt, StrictInt, model_validator

from mnmt.data.formats.layout import Layout, Quoting
from mnmt.data.patterns import find_shards
from mnmt.data.sources import Bitext, FileKey, Text
from mnmt.support.settings import Settings

LONGEST = 8192  # the most that max_length can be
FEWEST_PIECES = 300


def _check_language(code: str) -> str:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", code) or code in ("pad", "unk"):
        raise ValueError("a language is letters, digits and underscores, such as de or pt_BR")
    return code


def _check_pair(pair: str) -> str:
    languages = pair.split("-")
    if len(set(languages)) != 2 or len(languages) != 2:
        raise ValueError("a pair is two different languages joined by a hyphen, such as en-de or en-pt_BR")
    return "-".join(map(_check_language, languages))


def _check_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.+-]*", name):
        raise ValueError("a name is letters, digits and any of _ . + -, such as news or wmt14")
    return name


def _check_column(column: str | int) -> str | int:
    if isinstance(column, int) and column < 1:
        raise ValueError("columns are counted from 1")
    return column


def _check_part(part: str) -> str:
    match = re.fullmatch(r"([1-9][0-9]{0,8})/([1-9][0-9]{0,8})", part)
    if not match or int(match[1]) > int(match[2]):
        raise ValueError('a part is written as "2/3", for the second of every three pairs')
    return part


def _each_side(value: Any, pair: str) -> list[Any]:
    """What `files` or `columns` gives each language of a pair, with the placeholders filled in."""
    first, second = pair.split("-")
    if isinstance(value, dict):
        value = [value.get(first), value.get(second)]
    elif not isinstance(value, list):
        value = [value, value]
    both = {"pair": pair, "first": first, "second": second, "sorted": "-".join(sorted((first, second)))}
    return [
        _fill(value[0], lang=first, other=second, **both),
        _fill(value[1], lang=second, other=first, **both),
    ]


def _fill(pattern: Any, **texts: str) -> Any:
    if not isinstance(pattern, str):
        return pattern
    return re.sub(r"\{(\w+)\}", lambda match: texts.get(match[1], match[0]), pattern)


def _identity_is_lossless(name: Any) -> Any:
    """That is sentencepiece's word for it."""
    return "lossless" if name == "identity" else name


Language = Annotated[str, AfterValidator(_check_language)]
Pair = Annotated[str, AfterValidator(_check_pair)]
Name = Annotated[str, AfterValidator(_check_name)]
Column = Annotated[str | StrictInt, AfterValidator(_check_column)]


class Corpus(Settings):
    """Some language pairs, and where their sentences are."""

    pairs: list[Pair] = []
    """Such as `["en-de", "en-pt_BR"]`. A language is letters, digits and underscores"""
    languages: list[Language] = []
    """In place of `pairs`: every pair of these"""
    files: str | list[str] | dict[str, str] | None = None
    """A file for each language: a pattern with `{lang}`, a list in the pair's order, or a table by language"""
    file: str | None = None
    """Or one file with both languages, in the format that its suffix names. Several pairs may share it"""
    tsv: str | None = None
    """Or one tab-separated file for each pair, whatever its suffix"""
    columns: str | list[Column] | dict[str, Column] | None = None
    """Where the two sentences are in a file: names, or numbers from 1. It takes the forms that `files` takes"""
    quoting: Quoting = "detect"
    """Whether a table's quotation marks are a spreadsheet's, or text"""
    delimiter: str | None = Field(default=None, pattern='^[^"\r\n ]$')
    """Of a table's columns. By default its suffix or its header tells"""
    part: Annotated[str, AfterValidator(_check_part)] = "1/1"
    """`"2/3"` reads only the second of every three pairs of each file"""
    both_ways: bool = True
    """With `false`, only the direction that is written is used"""
    name: Name | None = None
    """A stage chooses its corpora by name, and test sets of different names are scored apart"""
    weight: PositiveFloat = 1.0
    """Multiplies how often the corpus is drawn in training"""

    @model_validator(mode="after")
    def _check(self) -> "Corpus":
        if bool(self.pairs) == bool(self.languages) or len(set(self.languages)) == 1:
            raise ValueError("give either pairs, or two or more languages")
        if [self.files, self.file, self.tsv].count(None) != 2:
            raise ValueError("give one of files, file and tsv")
        if self.files is not None and (self.delimiter or self.quoting != "detect"):
            raise ValueError("delimiter and quoting are for a table, which is given with file or tsv")
        if isinstance(self.files, str) and "{lang}" not in self.files:
            raise ValueError(f"files = {self.files!r} needs {{lang}} where the names of the two files differ")
        for key in ("files", "columns"):
            self._check_both_sides(key)
        if self.tsv is not None and self._is_shared(self.tsv):
            raise ValueError(
                f"tsv = {self.tsv!r} needs {{pair}}, since there are several pairs. "
                "For one table with a column for each language, use file"
            )
        return self

    def _check_both_sides(self, key: str) -> None:
        """Each language of each pair must get a value, and no value may stand for two languages."""
        value = getattr(self, key)
        if value is None:
            return
        if isinstance(value, list) and len(value) != 2:
            raise ValueError(f"a list of {key} has two entries, in the order of the pair")
        if isinstance(value, dict) and (lacking := set(self.all_languages) - set(value)):
            raise ValueError(f"{key} has no entry for {min(lacking)}")
        owners: dict[tuple[Any, Any], str] = {}  # the language of each file, or of each column of a file
        for pair in self.all_pairs:
            sides = zip(pair.split("-"), self._files_of(pair), _each_side(self.columns, pair), strict=True)
            for language, file, column in sides:
                is_known = self.files is not None or column is not None
                if is_known and owners.setdefault((file, column), language) != language:
                    where = repr(file) if column is None else f"column {column!r} of {file!r}"
                    raise ValueError(f"{where} would be read as both {owners[file, column]} and {language}")

    def _files_of(self, pair: str) -> list[Any]:
        """The pattern of each side's file. With `file` or `tsv` they are the same."""
        return _each_side(self.files or self.file or self.tsv, pair)

    def _is_shared(self, pattern: str) -> bool:
        return len({_each_side(pattern, pair)[0] for pair in self.all_pairs}) < len(self.all_pairs)

    def bitext(self, pair: str, folder: Path) -> Bitext:
        """One of its pairs, with the files that are in `folder` now."""
        first, second = pair.split("-")
        patterns = self._files_of(pair)
        key: FileKey = "files"
        if self.files is None:
            key = "file" if self.tsv is None else "tsv"
            patterns = patterns[:1]
        layout = Layout(
            columns=None if self.columns is None else tuple(_each_side(self.columns, pair)),
            quoting=self.quoting,
            delimiter=self.delimiter,
            shared=self.file is not None and self._is_shared(self.file),
        )
        return Bitext(
            first=first,
            second=second,
            paths=tuple(find_shards(folder, patterns)),
            both_ways=self.both_ways,
            name=self.name,
            weight=self.weight,
            key=key,
            layout=layout,
            part=self.part,
        )

    @property
    def all_pairs(self) -> list[str]:
        """Each pair once, whether it was given or follows from `languages`."""
        if self.pairs:
            return list(dict.fromkeys(self.pairs))
        languages = dict.fromkeys(self.languages)
        return [f"{first}-{second}" for first, second in itertools.combinations(languages, 2)]

    @property
    def all_languages(self) -> list[str]:
        """Both languages of every pair, with repeats."""
        return [language for pair in self.all_pairs for language in pair.split("-")]


class Monolingual(Settings):
    """Some languages, and a pattern for the names of their files."""

    languages: list[Language] = Field(min_length=1)
    """Each has its own text"""
    files: str
    """A pattern with `{lang}`"""
    join: PositiveInt | None = None
    """The most consecutive lines in one example to denoise. By default as many as fit; 1 if the lines have no order"""
    column: Column | None = None
    """Of a table: a name, or a number from 1"""
    name: Name | None = None
    """As for a corpus"""
    weight: PositiveFloat = 1.0
    """As for a corpus"""

    @model_validator(mode="after")
    def _check(self) -> "Monolingual":
        if "{lang}" not in f"{self.files}{self.column}" and len(set(self.languages)) > 1:
            raise ValueError(f"files = {self.files!r} needs {{lang}}, since there are several languages")
        return self

    @property
    def all_languages(self) -> list[str]:
        """Each language once."""
        return list(dict.fromkeys(self.languages))


class CleanSettings(Settings):
    """Which training pairs, and monolingual sentences, to leave out."""

    duplicates: bool = False
    """Leave out each repeat after the first, among the corpora that have the same languages and `name`"""
    copies: bool = False
    """Leave out pairs whose two sides are the same"""
    overlap: bool = True
    """Leave out whatever shares a sentence with a validation or test set"""
    wrong_language: bool = False
    """Leave out whatever py3langid finds far more likely to be in another language"""
    max_ratio: float | None = Field(default=None, ge=1)
    """Leave out pairs whose longer side has more than this many times the pieces of the shorter"""


class NewLanguage(Settings):
    """A language that the initial model is to gain."""

    like: Language | None = None
    """The language whose tag its own starts as. By default it is the mean of all tags"""
    pieces: int = Field(default=2000, ge=0, le=1 << 20)
    """The most pieces to learn for its new characters. One that would still be `<unk>` gets a piece beyond these"""


class DataSettings(Settings):
    """A recipe's `[data]` table: the text, and how to learn a vocabulary from it and sample it."""

    folder: Path = Path()
    """Where the files are. A relative path starts at the current directory"""
    train: list[Corpus] = []
    """The [corpora](corpora.md) to train on"""
    monolingual: list[Monolingual] = []
    """Texts to denoise and to mine"""
    valid: list[Corpus] = []
    """The corpora that choose the best model. They have the keys of `train`"""
    test: list[Corpus] = []
    """Those that `mnmt evaluate` scores, likewise"""
    new_languages: dict[Language, NewLanguage] = {}
    """A table for each language to add to the `initial_model`"""
    vocab_size: int | None = Field(None, ge=FEWEST_PIECES, le=1 << 24)
    """The most pieces in the shared vocabulary, with its 256 bytes and its tags"""
    vocab_type: Literal["bpe", "unigram"] = "bpe"
    """sentencepiece's algorithm"""
    vocab_sentences: PositiveInt = 2_000_000
    """About the most sentences to learn the vocabulary from"""
    vocab_memory: float | None = Field(default=3.0, ge=0.1)
    """The most memory to learn it in, in GB. Fewer sentences are taken if need be"""
    normalization: Annotated[Literal["lossless", "nmt_nfkc"], BeforeValidator(_identity_is_lossless)] = "lossless"
    """Whether text stays as it is written, or gets sentencepiece's form of NFKC"""
    clean: CleanSettings = CleanSettings()
    max_length: int = Field(256, ge=4, le=LONGEST)
    """The most pieces in a sentence, up to 8192. With an `initial_model`, the default is that model's"""
    temperature: float = Field(1.0, ge=0.1)
    """A direction with n pairs is drawn in proportion to n^(1/T), and so is the vocabulary's sample"""

    @model_validator(mode="after")
    def _check(self) -> "DataSettings":
        if any(corpus.weight != 1 for corpus in (*self.valid, *self.test)):
            raise ValueError("weight says how often a corpus is drawn in training, so valid and test take none")
        taught = {language for corpus in self.train for language in corpus.all_languages}
        taught |= {language for text in self.monolingual for language in text.all_languages}
        if untaught := sorted(self.new_languages.keys() - taught):
            raise ValueError(f"new_languages has {untaught[0]}, but neither train nor monolingual has text in it")
        return self


def find_bitexts(corpora: Sequence[Corpus], folder: Path) -> list[Bitext]:
    """The files of each pair of each corpus. The files need not exist."""
    return [corpus.bitext(pair, folder) for corpus in corpora for pair in corpus.all_pairs]


def find_texts(corpora: Sequence[Monolingual], folder: Path) -> list[Text]:
    """The files of each language of each corpus. The files need not exist."""
    return [
        Text(
            language=language,
            paths=tuple(find_shards(folder, [_fill(corpus.files, lang=language)])),
            join=corpus.join,
            column=_fill(corpus.column, lang=language),
            name=corpus.name,
            weight=corpus.weight,
        )
        for corpus in corpora
        for language in corpus.all_languages
    ]


def training_sources(settings: DataSettings) -> list[Bitext | Text]:
    """What prepared data is made from, in the order of its shards."""
    bitexts = find_bitexts([*settings.train, *settings.valid], settings.folder)
    return [*bitexts, *find_texts(settings.monolingual, settings.folder)]


def training_files(settings: DataSettings) -> list[Path]:
    """The files of `training_sources`."""
    return [path for source in training_sources(settings) for path in source.paths]
