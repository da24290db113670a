"""What an imported or a grown vocabulary knows beyond its pieces.

It is stored in the sentencepiece model's own file, in the fields from 200 on, which that format leaves to other
programs. So it goes wherever the file goes, and survives an edit of the pieces.
"""

import dataclasses
import functools
from typing import Any, Literal

from mnmt.support.settings import Settings

#: Whose pieces they are, which decides how a tag is spelt.
Style = Literal["own", "mbart", "nllb", "m2m100", "marian"]
_FIELDS = {"notes": 200, "source": 201, "target": 202}

_NUL = "<U+0000>"


def storable(piece: str) -> str:
    """sentencepiece takes no piece with U+0000 in it, and M2M100 has seven. Ours are control symbols, spelt so."""
    return piece.replace("\0", _NUL)


def as_published(piece: str) -> str:
    """Undoes `storable`."""
    return piece.replace(_NUL, "\0")


class Notes(Settings):
    """The part that is JSON."""

    style: Style
    #: The name of each language whose tag has another code: {"deu_Latn": "de"}.
    names: dict[str, str] = {}
    #: The code of the language that a Marian model translates into when it is given no tag.
    untagged: str | None = None
    #: Where Marian's checkpoint has `<pad>`, `<unk>` and `</s>`, which are our first three pieces.
    their_rows: list[int] = []
    #: How many pieces it had when it was imported. The splitters lack those that were added since.
    imported: int = 0
    #: The number of the first piece that was added for characters that it lacked, if any was.
    first_added: int | None = None


@dataclasses.dataclass(frozen=True)
class Extras:
    """The notes, and the sentencepiece models that split text where the pieces alone do not say how."""

    notes: Notes
    source: bytes = b""
    target: bytes = b""  # empty where targets are split as sources are

    @classmethod
    def read(cls, serialized: bytes) -> "Extras | None":
        """From a sentencepiece model's bytes, if it has any."""
        fields = _message_type().FromString(serialized)
        if not fields.notes:
            return None
        return cls(Notes.model_validate_json(fields.notes), source=fields.source, target=fields.target)

    def written_into(self, serialized: bytes) -> bytes:
        """The sentencepiece model, with these in place of any that it has."""
        fields = _message_type().FromString(serialized)  # protobuf keeps the fields that it does not know
        fields.notes = self.notes.model_dump_json().encode()
        fields.source = self.source
        fields.target = self.target
        return fields.SerializeToString()


def model_proto(serialized: bytes = b"") -> Any:
    """A sentencepiece model, as a message that can be edited."""
    from sentencepiece import sentencepiece_model_pb2

    return sentencepiece_model_pb2.ModelProto.FromString(serialized)


@functools.cache
def _message_type() -> Any:
    """A protobuf message that has our fields alone."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    file = descriptor_pb2.FileDescriptorProto(name="extras.proto")
    message = file.message_type.add(name="Extras")
    for name, number in _FIELDS.items():
        message.field.add(name=name, number=number, type="TYPE_BYTES", label="LABEL_OPTIONAL")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Extras"))
