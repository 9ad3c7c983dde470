"""The recipes. All that depends on `--recipe` is in the recipe's own file."""

from toan.training.recipes.base import Recipe, Stage, Start
from toan.training.recipes.fast import Fast
from toan.training.recipes.pairs import Pairs
from toan.training.recipes.paper import Paper

RECIPES: dict[str, Recipe] = {"paper": Paper(), "fast": Fast(), "pairs": Pairs()}

__all__ = ["RECIPES", "Recipe", "Stage", "Start"]
