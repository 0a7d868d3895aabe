"""The experiment file: a set of recipes, and the rules to evaluate them under."""

from copy import deepcopy
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt

from hypercombiner.errors import InvalidValueError
from hypercombiner.models.cards import LesionCard
from hypercombiner.utils.settings import Settings
from hypercombiner_training.recipe import Tables, merge_tables, read_recipe, read_tables, validate_tables
from hypercombiner_training.segmentation.recipe import SegmentationRecipe


class Row(Settings):
    name: str = Field(pattern=r"^[^|\n]+$")
    recipe: Path
    rule: Literal["fitted", "best", "vote"] = "fitted"
    """`fitted` fits the recipe's rule family to the decision table, `best` selects the family's best rule on
    the validation patients, and `vote` is a majority vote of the modalities' own masks."""


class TableNumbers(Settings):
    """The number of the decision table for each area. The defaults are those of PI-RADS."""

    gland: int = 63
    transition: int = 31
    peripheral: int = 119


class Comparison(Settings):
    """One row of panels in Figure 4."""

    title: str
    rows: tuple[Row, ...] = Field(min_length=2)


class Table3Config(Settings):
    data: str
    """A description of the real and simulated data, for the captions of the table and the figure."""
    seeds: tuple[NonNegativeInt, ...] = Field((0,), min_length=1)
    numbers: TableNumbers = TableNumbers()
    rows: tuple[Row, ...] = Field(min_length=1)
    compared_numbers: tuple[int, ...] = Field((63, 31, 119), min_length=1)
    comparisons: tuple[Comparison, ...] = ()
    share_of_steps: float = Field(1, gt=0, le=1)
    """The factor on every recipe's steps, under which a HyperCombiner still trains longer than a Combiner."""
    changes: dict[str, Any] = Field(default_factory=dict)
    """Overrides for every recipe. Those of `dynunet` apply only to recipes that have one."""

    @classmethod
    def from_file(cls, path: Path, changes: Tables) -> Self:
        return validate_tables(cls, merge_tables(read_tables(path), {"changes": changes}), path)

    def load_recipe(self, path: Path, number: int, seed: int) -> SegmentationRecipe:
        """Read a recipe with all overrides. A rule that is fitted to a table is fitted to table `number`."""
        original, changes = read_recipe(path), deepcopy(self.changes)
        if not (isinstance(original, SegmentationRecipe) and isinstance(original.model, LesionCard)):
            raise InvalidValueError(f"{path} is not the recipe of a lesion network", name="recipe")
        match changes:
            case {"model": {"network": dict(network)}} if original.model.network.dynunet is None:
                network.pop("dynunet", None)
        steps = max(round(original.schedule.steps * self.share_of_steps), 1)
        changes = merge_tables({"schedule": {"steps": steps}}, changes)
        rules = {} if original.rules.number is None else {"rules": {"number": number}}
        recipe = read_recipe(path, merge_tables(changes, {"schedule": {"seed": seed}, **rules}))
        assert isinstance(recipe, SegmentationRecipe)
        return recipe
