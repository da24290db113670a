"""The recipes that come with mnmt, and the scripts that go with them."""

from pathlib import Path


def built_in_recipes() -> dict[str, Path]:
    """The files, by name."""
    return {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"), key=lambda path: path.stem)}
