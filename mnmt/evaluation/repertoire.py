"""A model's languages and directions, by whichever codes a test set or a user gives them."""

from collections.abc import Collection, Sequence

from mnmt.data.codes import closest


def among(code: str, languages: Collection[str]) -> str:
    """The one of these that the code means, such as `de` for `deu_Latn`; or else the code itself."""
    return code if code in languages else closest(code, languages) or code


class Repertoire:
    """`targets` are the languages that a model can write, and `trained` the directions that it was trained on."""

    def __init__(self, targets: Sequence[str], trained: Sequence[str]) -> None:
        self.targets = targets
        sources = (among(direction.split("-")[0], targets) for direction in trained)
        self.languages = list(dict.fromkeys([*targets, *sources]))
        self._trained = {self._named(direction) for direction in trained}

    def name(self, code: str) -> str:
        """The model's own for that language."""
        return among(code, self.languages)

    def is_supervised(self, direction: str) -> bool:
        """Whether it was trained on a direction, such as en-de or eng-deu."""
        return self._named(direction) in self._trained

    def _named(self, direction: str) -> tuple[str, ...]:
        return tuple(map(self.name, direction.split("-")))
