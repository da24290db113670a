"""A sentencepiece vocabulary shared by all languages, with a tag for each."""

import dataclasses
import functools
import re
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import sentencepiece
from numpy.typing import NDArray

from mnmt.data.codes import closest
from mnmt.data.spaces import has_lossless_rules, one_line, tidy, with_tidy_rules
from mnmt.data.spelling import Spelling
from mnmt.data.splitters import Splitters
from mnmt.data.vocabulary_extras import Extras, Notes, Style
from mnmt.support import storage
from mnmt.support.errors import MnmtError

# Every vocabulary has this EOS. Those of mBART, NLLB and M2M100 have the other two elsewhere.
PAD = 0
UNK = 1
EOS = 2
#: The tag of the language that a Marian model translates into when it is given none.
NO_TAG = -1
FILE_NAME = "vocabulary.model"
#: How each style spells the tag of a language's code.
TAG_SPELLINGS: dict[Style, str] = {"own": "<{}>", "mbart": "{}", "nllb": "{}", "m2m100": "__{}__", "marian": ">>{}<<"}
_BARE_CODE = re.compile(r"([A-Za-z][A-Za-z0-9]*_\w+)")  # de_DE, deu_Latn
# A space, or a script that has none between its words: Thai, Lao, Tibetan, Burmese, Khmer, kana and Han.
_WORD_START = re.compile("[▁\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")


def code_of_tag(piece: str, style: Style) -> str | None:
    """The language's code, if the piece is spelt as a tag."""
    spelling = TAG_SPELLINGS[style]
    match = re.fullmatch(_BARE_CODE if spelling == "{}" else spelling.format("(.+)"), piece)
    return match[1] if match else None


class Vocabulary:
    """Tags and `</s>` are control symbols, which no text encodes to. A piece's number is its row in the embedding.

    In ours a tag is `<de>`, and rare characters fall back to their bytes. An imported one keeps its own tags, such as
    `de_DE` or `deu_Latn`. A tag answers to any code of its language, such as "de", "ger" or "de-AT".
    """

    def __init__(self, serialized: bytes) -> None:
        self.serialized = serialized
        self._processor = sentencepiece.SentencePieceProcessor()
        self._processor.load_from_serialized_proto(serialized)
        self.pieces: list[str] = self._processor.id_to_piece(list(range(self._processor.get_piece_size())))
        self.controls = [i for i in range(len(self)) if self._processor.is_control(i) and i != EOS]
        self.unk: int = self._processor.unk_id()
        self.is_lossless = has_lossless_rules(self._processor)
        self.tidy = one_line if self.is_lossless else tidy  # what it does to white space

        self.extras = Extras.read(serialized)  # ours and mBART's have none, until they gain pieces
        self.notes = self.extras.notes if self.extras else Notes(style="mbart" if self.pieces[0] == "<s>" else "own")
        self.style = self.notes.style
        self.splitters = Splitters(serialized, self.extras, self.unk) if self.extras and self.extras.source else None
        self.splits_targets_apart = bool(self.extras and self.extras.target)

        self.codes = self._find_codes()  # the tags, by their whole codes, such as de_DE
        self._tags: dict[str, int] = {}  # by language
        for code, tag in self.codes.items():
            language = self.notes.names.get(code, code.partition("_")[0] if self._has_bare_tags else code)
            self._tags[code if language in self._tags else language] = tag  # an earlier code may have the short name
        self._found: dict[str, int | None] = {**self._tags, **self.codes}  # by each code that has been asked for
        self.mask: int = self._processor.piece_to_id("<mask>") if self._has_bare_tags else self.unk

    def _find_codes(self) -> dict[str, int]:
        codes = {self.notes.untagged: NO_TAG} if self.notes.untagged else {}
        for i in self.controls:
            if i > EOS and (code := code_of_tag(self.pieces[i], self.style)):
                codes[code] = i
        return codes

    @property
    def _has_bare_tags(self) -> bool:
        return TAG_SPELLINGS[self.style] == "{}"

    @classmethod
    def load(cls, folder: Path) -> "Vocabulary":
        """Reads the vocabulary that `save` wrote into `folder`."""
        path = folder / FILE_NAME
        with storage.reading(path):
            serialized = path.read_bytes()
        try:
            return cls(serialized)
        except (RuntimeError, ValueError, IndexError):  # sentencepiece's own words are about its source code
            raise MnmtError(f"{path} is damaged: its {len(serialized):,} bytes are not a sentencepiece model") from None

    def save(self, folder: Path) -> None:
        """Writes the sentencepiece model into `folder`."""
        with storage.replacing(folder / FILE_NAME) as partial:
            partial.write_bytes(self.serialized)

    def for_export(self) -> "Vocabulary":
        """The same pieces, with rules by which sentencepiece alone splits a line as `encode` does."""
        if self.is_lossless:
            return self
        serialized = with_tidy_rules(self.serialized)
        if self.extras and self.extras.source:
            source = with_tidy_rules(self.extras.source)
            target = self.extras.target and with_tidy_rules(self.extras.target)
            serialized = dataclasses.replace(self.extras, source=source, target=target).written_into(serialized)
        return Vocabulary(serialized)

    def with_first_added(self, row: int) -> "Vocabulary":
        """The pieces from this row on may still be untrained."""
        notes = self.notes.model_copy(update={"first_added": row})
        return Vocabulary(dataclasses.replace(self.extras or Extras(notes), notes=notes).written_into(self.serialized))

    def their_order(self) -> list[int]:
        """Our rows, in the order of the checkpoint that it was imported from."""
        moved = self.notes.their_rows
        order = list(range(len(moved), len(self)))
        for row in sorted(range(len(moved)), key=moved.__getitem__):
            order.insert(moved[row], row)
        return order

    def __len__(self) -> int:
        return len(self.pieces)

    def extends(self, other: "Vocabulary") -> bool:
        """Whether it is the other one, or that with more pieces at its end."""
        return self.pieces[: len(other)] == other.pieces

    @property
    def languages(self) -> list[str]:
        """The languages that it can translate into."""
        return list(self._tags)

    def names(self, language: str) -> bool:
        """Whether this is the very name or code of one of its tags."""
        return language in self.codes or language in self._tags

    def knows(self, language: str) -> bool:
        """Whether `tag` takes this name or code."""
        return self._find_tag(language) is not None

    def tag(self, language: str) -> int:
        """The id of a language's tag, or NO_TAG."""
        tag = self._find_tag(language)
        if tag is None:
            only = "translates only into" if list(self._tags.values()) == [NO_TAG] else "has"
            raise MnmtError(f"unknown language {language!r}; this model {only} {', '.join(self._tags)}")
        return tag

    def _find_tag(self, language: str) -> int | None:
        if language not in self._found:
            tags = self._tags if self.style == "mbart" else self.codes  # the regions of ar_AR and de_DE mean nothing
            code = closest(language, tags)
            self._found[language] = None if code is None else tags[code]
        return self._found[language]

    def source_tag(self, language: str) -> int:
        """Like `tag`. A language without one gets a number below NO_TAG, which tells it from others and is no row."""
        return self.tag(language) if self.knows(language) else NO_TAG - 1 - zlib.crc32(language.encode())

    def spell_tag(self, language: str) -> str:
        """The control symbol that would be the tag of a language that it lacks."""
        if self._has_bare_tags and not _BARE_CODE.fullmatch(language):
            return f"{language}_XX"
        return TAG_SPELLINGS[self.style].format(language)

    def never_output(self) -> list[int]:
        """Padding, `<unk>`, the tags, and the bytes of control characters, one of which would end the line."""
        control_bytes = self._processor.piece_to_id([f"<0x{byte:02X}>" for byte in range(32)])
        return sorted({self.unk, *self.controls, *control_bytes})

    @functools.cached_property
    def starts_word(self) -> NDArray[np.bool_]:
        """Whether each piece begins a word. In a script without spaces, every piece does."""
        return np.array([_WORD_START.match(piece) is not None for piece in self.pieces])

    def encode(self, sentences: Sequence[str], *, target: bool = False) -> list[list[int]]:
        """The ids of each sentence's pieces, without a tag or `</s>`. Marian splits a `target` by another model."""
        tidied = [self.tidy(sentence) for sentence in sentences]
        if not tidied:
            return []
        return self.splitters.encode(tidied, target) if self.splitters else self._processor.encode(tidied)

    def encode_as_taught(self, sources: Sequence[str]) -> list[list[int]]:
        """Like `encode`, for text that a trained model is to read: canonically equal sources get the same pieces."""
        return self._spelling.encode(sources)

    @functools.cached_property
    def _spelling(self) -> Spelling:
        return Spelling(self.pieces, self.unk, self.encode)

    def split(self, sentences: Sequence[str], *, target: bool = False) -> list[list[str]]:
        """Like `encode`, but it gives the text of each piece, even of one that has no row."""
        tidied = [self.tidy(sentence) for sentence in sentences]
        return self.splitters.split(tidied, target) if self.splitters else self._processor.encode(tidied, out_type=str)

    def normalize(self, sentences: Sequence[str]) -> list[str]:
        """The text that their pieces spell, with ▁ for a space."""
        return [self._processor.normalize(self.tidy(sentence)) for sentence in sentences]

    def count(self, sentence: str) -> int:
        """The number of pieces in a sentence, as a source or as a target, whichever is more."""
        if self.splitters:
            return max(len(self.split([sentence], target=target)[0]) for target in (False, True))
        return len(self._processor.encode(self.tidy(sentence)))

    def decode(self, ids: list[int]) -> str:
        """The text of these pieces, as one line."""
        return self.tidy(self._processor.decode(ids)) if ids else ""
