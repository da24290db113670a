"""Writes the table of keys at the end of docs/recipes.md, from the settings and their docstrings.

With --check it changes nothing, and fails if the page is out of date.
"""

import json
import sys
import typing
from collections.abc import Iterator
from pathlib import Path

from mnmt.support.settings import Settings

Settings.model_config["use_attribute_docstrings"] = True  # before any settings are defined. It makes that slow

from mnmt.training import fitting  # noqa: E402
from mnmt.training.recipe import Recipe  # noqa: E402

PAGE = Path(__file__).parents[1] / "docs" / "recipes.md"
HEADING = "## Every key\n"
FITTED = ["data.vocab_size", *(f"model.{key}" for key in fitting.MODEL_KEYS)]
FITTED += [f"training.{key}" for key in fitting.STAGE_KEYS]


def leaves(annotation: object) -> Iterator[object]:
    """The types and the literal values that an annotation is made of."""
    arguments = typing.get_args(annotation)
    if not arguments:
        yield annotation
    for argument in arguments[:1] if typing.get_origin(annotation) is typing.Annotated else arguments:
        yield from leaves(argument)


def rows(kind: type[Settings], prefix: str, seen: set[type]) -> Iterator[str]:
    """A table that stands in several places is listed at the first."""
    seen.add(kind)
    for name, field in kind.model_fields.items():
        parts = list(leaves(field.annotation))
        table = next((each for each in parts if isinstance(each, type) and issubclass(each, Settings)), None)
        owners = [base for base in kind.__mro__ if name in getattr(base, "model_fields", ())]
        if meaning := next(filter(None, (base.model_fields[name].description for base in owners)), None):
            is_fitted = prefix + name in FITTED
            is_plain = not (table or is_fitted or field.is_required() or field.default is None)
            values = [field.default] if is_plain else []
            if typing.get_origin(field.annotation) is typing.Literal:
                values += [each for each in parts if each not in values]
            shown = " or ".join(f"`{json.dumps(value, default=str)}`" for value in values)
            if is_fitted:
                shown = f"[Fitted](training.md#what-mnmt-chooses){shown and ': '}{shown}"
            yield f"| `{prefix}{name}` | {shown} | {meaning} |\n"
        elif table is None:
            raise SystemExit(f"{kind.__name__}.{name} needs a docstring")
        if table and table not in seen:
            place = "training" if name == "stages" else name + ".LANG" * (name == "new_languages")
            yield from rows(table, f"{prefix}{place}.", seen)


def main() -> None:
    old = PAGE.read_text(encoding="utf-8")
    table = "| Key | Default, or other values | Meaning |\n| --- | --- | --- |\n" + "".join(rows(Recipe, "", set()))
    new = f"{old.partition(HEADING)[0]}{HEADING}\n{table}"
    if "--check" not in sys.argv:
        PAGE.write_text(new, encoding="utf-8")
    elif new != old:
        raise SystemExit(f"{PAGE} is out of date. Run python scripts/recipe_keys.py")


if __name__ == "__main__":
    main()
