"""CrossConST as a fairseq 0.12 criterion. docs/other-trainers.md is the guide."""

from pathlib import Path

# fairseq puts this folder's parent first on sys.path, so nothing beside it may share a name with a real package.
#: The folder for `--user-dir`. `python -m mnmt.integrations.fairseq` prints it.
USER_DIR = str(Path(__file__).with_name("mnmt_fairseq"))

__all__ = ["USER_DIR"]
