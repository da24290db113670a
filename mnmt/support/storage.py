"""Files and folders that appear whole or not at all, and carry the version of their format."""

import contextlib
import glob
import json
import os
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from mnmt.support.errors import MnmtError
from mnmt.support.migrations import current_version, migrate
from mnmt.support.terminal import console

_LOCK = ".lock"
_HELD = ".held"  # in a scratch folder: its writer has had the lock, so a free lock means that the writer is dead

# No output may replace these files, in a folder that is a run's, a stage's, a model's or prepared data.
_FOLDER_MARKS = ("run.json", "last.safetensors", "model.json", "data.json")
_RUN_FILES = (*_FOLDER_MARKS, "weights.safetensors", "vocabulary.model", "log.jsonl", "*.tokens", "*.offsets")
_DTYPE_NAMES = {
    torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", torch.int64: "I64",
    torch.int32: "I32", torch.int16: "I16", torch.int8: "I8", torch.uint8: "U8", torch.bool: "BOOL",
}  # fmt: skip


class DamagedError(MnmtError):
    """A file can be read, but is not what its format says."""


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A place to write a file, or a new folder, which takes `path`'s name once it is all on the disk.

    Of two processes that write one file at once, the later to finish wins. Of two that make one folder, it fails.
    """
    _refuse_device(path)
    path = path.resolve()
    with writing(path), scratch_for(path) as scratch:
        partial = scratch / path.name
        yield partial
        if partial.is_dir():
            for written in list(partial.iterdir()):
                _flush(written)
            refuse_to_overwrite(path)  # another process may have made it in the meantime
        _flush(partial)
        partial.replace(path)
        _flush(path.parent)


def remove(folder: Path) -> None:
    """Removes a folder in one step, so that no part of it is left to be taken for the whole."""
    if folder.exists():
        with writing(folder), scratch_for(folder) as scratch:
            folder.rename(scratch / folder.name)


@contextlib.contextmanager
def scratch_for(path: Path) -> Iterator[Path]:
    """A hidden folder beside `path` that is this process's alone. It clears away those of killed processes."""
    prefix = f".{path.name[:50]}"  # a name has 255 bytes at most
    for other in path.parent.glob(f"{glob.escape(prefix)}.*.partial"):
        with contextlib.suppress(OSError):  # it may be another user's
            if (other / _HELD).exists() and not is_locked(other):
                shutil.rmtree(other)
    scratch = path.with_name(f"{prefix}.{secrets.token_hex(4)}.partial")
    scratch.mkdir(parents=True)
    lock = filelock.FileLock(scratch / _LOCK)
    try:
        with contextlib.suppress(NotImplementedError, OSError):  # a file system without locks can still be written
            lock.acquire()
            (scratch / _HELD).touch()
        yield scratch
    finally:
        lock.release()
        shutil.rmtree(scratch, ignore_errors=True)


def refuse_to_overwrite(folder: Path) -> None:
    """Raises unless `folder` is absent or empty. What an interrupted write left behind does not count."""
    if not folder.exists():
        return
    is_empty = folder.is_dir() and all(entry.match(".*.partial") or entry.name == _LOCK for entry in folder.iterdir())
    if not is_empty:
        raise MnmtError(f"{folder} exists and is not an empty folder; choose another, or remove it")


@contextlib.contextmanager
def exclusively(folder: Path, wait: bool = False) -> Iterator[None]:
    """Locks a folder against other processes. The system frees the lock when its process ends, however it ends."""
    if folder.exists() and not folder.is_dir():
        raise MnmtError(f"{folder} is a file, where a folder is needed")
    lock = filelock.FileLock(folder / _LOCK)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=2)
        except filelock.Timeout:
            if not wait:
                raise MnmtError(f"another process is writing to {folder}") from None
            console.print(f"waiting for another process that is writing to {folder}")
            lock.acquire()
    try:
        yield
    finally:
        lock.release()


def is_locked(folder: Path) -> bool:
    """Whether a process, which may be this one, holds the folder's lock."""
    if not (folder / _LOCK).exists():
        return False
    try:
        with filelock.FileLock(folder / _LOCK, timeout=0):
            return False
    except filelock.Timeout:
        return True


def check_output_file(path: Path, inputs: Iterable[Path | None] = ()) -> None:
    """Before long work: refuses a path that `replacing` could not take, or that would cost an input or a run."""
    if str(path) == "-" or path.is_dir():
        raise _not_a_regular_file(path)
    _refuse_device(path)
    if path.exists() and any(each and each.exists() and path.samefile(each) for each in inputs):
        raise MnmtError(f"{path} is also an input; choose another output file")
    if _belongs_to_a_run(path.resolve()):
        raise MnmtError(f"{path} is part of a run or a model; choose another output file")
    _check_writable(path)


def _belongs_to_a_run(path: Path) -> bool:
    has_such_a_name = any(map(path.match, _RUN_FILES))
    return has_such_a_name and path.exists() and any(path.with_name(mark).exists() for mark in _FOLDER_MARKS)


def check_output_folder(folder: Path) -> None:
    """Before long work: refuses a path that `replacing` could not make a new folder at."""
    refuse_to_overwrite(folder)
    _check_writable(folder)


def _check_writable(path: Path) -> None:
    folder = next(each for each in path.resolve().parents if each.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise MnmtError(f"cannot write {path}: {folder} is not a folder that you may write to")


def _refuse_device(path: Path) -> None:
    """A rename would put a file in the place of a device or a pipe, or of whatever /dev/stdout leads to."""
    is_descriptor = path.absolute().parent in (Path("/dev"), Path("/dev/fd"), Path("/proc/self/fd"))
    is_special = path.exists() and not path.is_file() and not path.is_dir()
    if is_descriptor or is_special:
        raise _not_a_regular_file(path)


def _not_a_regular_file(path: Path) -> MnmtError:
    return MnmtError(f"{path} is not a regular file; the output needs one, so that it can appear whole")


def stamp(kind: str, content: Mapping[str, Any]) -> str:
    """The content as JSON text, headed by the name and version of its format."""
    stamped = {"format": f"mnmt-{kind}", "version": current_version(kind), **content}
    return json.dumps(stamped, indent=2, ensure_ascii=False) + "\n"


def unstamp(kind: str, text: str | bytes, origin: Path) -> dict[str, Any]:
    """The content of text that `stamp` wrote, migrated to the current version. `origin` is named in errors."""
    try:
        content = json.loads(text)
    except ValueError as error:
        raise DamagedError(f"{origin} is damaged: {error}") from None
    if not isinstance(content, dict) or content.pop("format", None) != f"mnmt-{kind}":
        raise MnmtError(f"{origin} is not an mnmt {kind} file")
    version = content.pop("version", None)
    return migrate(kind, content, version, origin)


def write_json(path: Path, kind: str, content: Mapping[str, Any]) -> None:
    """Writes a stamped JSON file, whole or not at all."""
    with replacing(path) as partial:
        partial.write_text(stamp(kind, content), encoding="utf-8")


def read_json(path: Path, kind: str) -> dict[str, Any]:
    """The content of a stamped JSON file, migrated to the current version."""
    with reading(path):
        return unstamp(kind, path.read_bytes(), path)


def write_tensors(
    path: Path, tensors: Mapping[str, Tensor], header: str | None = None, *, for_transformers: bool = False
) -> None:
    """Writes a safetensors file, whole or not at all, with `header` in its metadata."""
    metadata = None if header is None else {"mnmt": header}
    if for_transformers:
        metadata = {"format": "pt"}
    with replacing(path) as partial:
        safetensors.torch.save_file(dict(tensors), partial, metadata)
        partial.chmod(partial.parent.stat().st_mode & 0o666)  # by the umask; safetensors leaves it private


@contextlib.contextmanager
def writing_tensors(
    path: Path, like: Mapping[str, Tensor], header: str
) -> Iterator[Callable[[Iterable[Tensor]], None]]:
    """`write_tensors` of tensors that never exist all at once, which safetensors' own writer needs.

    It gives a function, which must be handed tensors with the shapes and dtypes of those in `like`, in that order.
    """
    entries: dict[str, Any] = {"__metadata__": {"mnmt": header}}
    end = 0
    for name, tensor in like.items():
        offsets = [end, end := end + tensor.nbytes]
        entries[name] = {"dtype": _DTYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": offsets}
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)

    with replacing(path) as partial, partial.open("wb") as file:

        def write(tensors: Iterable[Tensor]) -> None:
            with writing(path):
                for tensor in tensors:
                    if tensor.numel():
                        file.write(tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)

        file.write(len(text).to_bytes(8, "little") + text)
        yield write
        assert file.tell() == 8 + len(text) + end


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Every tensor of a safetensors file, on the CPU."""
    with reading(path), safetensors.safe_open(path, "pt") as file:
        names = file.keys()
        return {name: file.get_tensor(name) for name in names}


def read_header(path: Path) -> str:
    """The header that `write_tensors` was given, or an empty string."""
    with reading(path), safetensors.safe_open(path, "pt") as file:
        return (file.metadata() or {}).get("mnmt", "")


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns a failure to read or parse `path` into an error that names it."""
    try:
        yield
    except OSError as error:
        raise MnmtError(f"could not read {path}: {error.strerror or error}") from None
    except (safetensors.SafetensorError, RuntimeError) as error:  # the second is sentencepiece's
        raise DamagedError(f"{path} is damaged: {error}") from None


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failure to write `path`, such as a full disk, into an error that names it."""
    try:
        yield
    except (OSError, safetensors.SafetensorError) as error:
        raise MnmtError(f"could not write {path}: {error}. What was saved before is intact.") from error


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
