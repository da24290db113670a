"""What `mnmt mine` is asked to do, and the mistakes in that which can be named before any work."""

import dataclasses
from pathlib import Path
from typing import Literal

from mnmt.data.corpus import CleanSettings
from mnmt.mining.bitext.reading import TextFile
from mnmt.mining.bitext.repeats import Ignoring
from mnmt.mining.embedding.encoders import encoder_files
from mnmt.mining.vectors.cutoff import check_threshold
from mnmt.mining.vectors.limits import MAX_K, MAX_PROBES, check_count
from mnmt.support import storage
from mnmt.support.errors import MnmtError, import_extra
from mnmt.support.terminal import console

Mode = Literal["mine", "score", "filter", "search"]


@dataclasses.dataclass(frozen=True)
class Inputs:
    """The files to read, and how to read them. Each pair is the source's and then the target's."""

    texts: tuple[TextFile, TextFile]
    embeddings: tuple[Path | None, Path | None]
    dim: int
    fp16: bool
    unify: Ignoring | None  # None keeps every line as a sentence of its own
    gold: Path | None

    @property
    def encoding(self) -> str:
        """Of every text file, the output included."""
        return self.texts[0].encoding


@dataclasses.dataclass(frozen=True)
class Embedding:
    """How to embed a side that comes without embeddings."""

    encoder: str | None
    precision: str
    pooling: str
    tag: str | None
    whiten: bool | None  # None leaves it to the command


@dataclasses.dataclass(frozen=True)
class Mining:
    """What to search for, and how."""

    mode: Mode
    k: int
    margin: str
    retrieval: str
    threshold: float | None  # None is estimated
    budget: int  # bytes
    approximate: bool
    probes: int | None

    @property
    def chooses_pairs(self) -> bool:
        """In the other modes, the output has a line for every line of the source."""
        return self.mode in ("mine", "filter")

    @property
    def estimates(self) -> bool:
        """Whether a threshold is needed, and none was given."""
        return self.chooses_pairs and self.threshold is None


@dataclasses.dataclass(frozen=True)
class Cleaning:
    """Which pairs to leave out. With no vocabulary at hand, `rules.max_ratio` counts characters."""

    rules: CleanSettings
    held_out: tuple[Path, ...]  # the texts that `rules.overlap` is about

    @property
    def is_wanted(self) -> bool:
        """Whether any rule is on."""
        return any(self.rules.model_dump().values())


@dataclasses.dataclass(frozen=True)
class Outputs:
    """Where the result goes. With `ids`, it has IDs in place of sentences."""

    path: Path
    ids: bool
    kept_work: Path | None
    verbose: bool

    @property
    def work(self) -> Path:
        """The folder to work in. Unless it is `kept_work`, it is removed at the end."""
        return self.kept_work or self.path.with_name(f".{self.path.name}.mnmt-work")


@dataclasses.dataclass(frozen=True)
class Request:
    """All of it."""

    inputs: Inputs
    embedding: Embedding
    mining: Mining
    cleaning: Cleaning
    outputs: Outputs

    def check(self) -> None:
        """Refuses what would otherwise be ignored, or fail only after the slow steps."""
        self._check_mining()
        self._check_cleaning()
        self._check_files()

    def _check_mining(self) -> None:
        mining = self.mining
        check_count("--neighborhood", mining.k, MAX_K)
        check_threshold(mining.threshold)
        if self.embedding.encoder is None and None in self.inputs.embeddings:
            raise MnmtError("give --src-embeddings and --trg-embeddings, or an --encoder")
        if self.embedding.whiten and any(self.inputs.embeddings):
            raise MnmtError("--whiten needs the --encoder to embed both sides; make files with `mnmt embed --whiten`")
        if self.inputs.gold and mining.mode != "mine":
            raise MnmtError(f"--gold scores mined pairs, and --mode is {mining.mode}")
        if mining.approximate:
            import_extra("faiss", "faiss")
        elif mining.probes is not None:
            raise MnmtError("--probes is a setting of --approximate")
        if mining.probes is not None:
            check_count("--probes", mining.probes, MAX_PROBES)
        if mining.threshold and not mining.chooses_pairs:
            console.print(f"warning: {_no_use(mining.mode, '--threshold')}")

    def _check_cleaning(self) -> None:
        if self.cleaning.is_wanted and not self.mining.chooses_pairs:
            raise MnmtError(_no_use(self.mining.mode, "--clean, --max-ratio or --held-out"))
        if self.cleaning.rules.wrong_language and not all(text.language for text in self.inputs.texts):
            raise MnmtError("--clean wrong-language needs --src-lang and --trg-lang")

    def _check_files(self) -> None:
        inputs = self.inputs
        outputs = self.outputs
        given = [*(text.path for text in inputs.texts), *inputs.embeddings, inputs.gold, *self.cleaning.held_out]
        files = [path for path in given if path is not None]
        if self.embedding.encoder:
            files += encoder_files(self.embedding.encoder)
        storage.check_output_file(outputs.path, files)
        work = outputs.work.resolve()
        if work.is_relative_to(outputs.path.resolve()):
            raise MnmtError(f"--work {outputs.work} would take the place of the output; choose another folder")
        doomed = [path for path in files if path.resolve().is_relative_to(work)]
        if doomed and outputs.kept_work is None:
            raise MnmtError(f"{doomed[0]} is in a folder that is removed at the end; keep it with --work {work}")


def _no_use(mode: Mode, flags: str) -> str:
    return f"--mode {mode} writes a line for every line, so it has no use for {flags}; --mode filter has"
