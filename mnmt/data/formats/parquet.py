"""Parquet, with a column `translation` as Hugging Face's datasets have it, or with a column for each language."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from mnmt.data.formats.layout import Layout, Row
from mnmt.data.formats.records import Record, from_translation_layout, select
from mnmt.data.text import open_bytes
from mnmt.support.errors import MnmtError, import_extra

_BATCH = 4096  # rows
_TEXT = re.compile(r"null|(large_)?string(_view)?|dictionary<values=(large_)?string.*")


def read(path: Path, languages: Sequence[str], layout: Layout) -> Iterator[Row]:
    """A row for each of the table's."""
    return select(_records(path, layout), path, languages, layout)


def _records(path: Path, layout: Layout) -> Iterator[Record]:
    arrow = import_extra("pyarrow", "parquet")
    parquet = import_extra("pyarrow.parquet", "parquet")
    with open_bytes(path) as stream:
        try:
            # With a buffer, a column is read piece by piece, however large the file's row groups are.
            table = parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
            # Python has no value for some of the others, such as a time in nanoseconds, so their type stands for them.
            kinds = {field.name: field.type for field in table.schema_arrow}
            texts = [name for name, kind in kinds.items() if name == "translation" or _TEXT.fullmatch(str(kind))]
            for batch in table.iter_batches(_BATCH, columns=texts, use_threads=False):
                for record in batch.to_pylist():
                    yield from_translation_layout(kinds | record, layout)
        except (arrow.ArrowException, UnicodeError) as error:
            raise MnmtError(f"could not read {path} as Parquet: {error}") from None
