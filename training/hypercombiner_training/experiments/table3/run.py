"""Training of an experiment's recipes, and their evaluation on the test patients."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path

from hypercombiner.errors import InvalidValueError, MissingInputError, add_error_context
from hypercombiner.evaluation.metrics import RuleOutcome
from hypercombiner.networks.combiner import CombinerConfig
from hypercombiner_training.data.folds import TEST_FOLD
from hypercombiner_training.data.subjects import Subject, select_with_images
from hypercombiner_training.experiments.table3.config import Row, Table3Config
from hypercombiner_training.experiments.table3.report import AREAS, Table3Report
from hypercombiner_training.experiments.table3.scorer import RuleOrVote, RuleScorer, pool_outcomes
from hypercombiner_training.segmentation.run import RunOptions, TrainingRun
from hypercombiner_training.trainer.distributed import get_rank


@dataclass(frozen=True)
class Table3Run:
    config: Table3Config
    output_directory: Path
    options: RunOptions

    def write_outputs(self) -> Path:
        """Train all networks, resuming from any checkpoints, and return the path of the table."""
        self.check_inputs()
        for run in self.runs.values():
            run.train_model()  # It rewrites the model file, which may be from another recipe or split.
        if get_rank() == 0:
            # Encoding a case costs more than applying a rule, so each network evaluates its rules together.
            rules: dict[RuleScorer, list[RuleOrVote]] = defaultdict(list)
            for (row, number, _), scorer in self.scorers.items():
                rules[scorer] += [scorer.select_rule(row, number, area) for area in AREAS]
            for scorer in rules:
                scorer.evaluate_rules(list(dict.fromkeys(rules[scorer])), self.test_subjects)
            report = Table3Report(self.config, self.evaluate_row, self.output_directory)
            report.write_files(self.test_subjects)
        return self.output_directory / "table3.md"

    def check_inputs(self) -> None:
        """Check every recipe, every rule and the cohort, before any training."""
        for run in self.runs.values():
            run.check_inputs(quiet=True)
        for (row, number, _), scorer in self.scorers.items():
            with add_error_context(f"{row.recipe}, under rule {number}"):
                scorer.list_candidates(row, number)
        for run in self.runs.values():
            for error in run.find_leakage(self.test_subjects, "the test set"):
                raise error
        if not any(subject.has_lesion for subject in self.test_subjects):
            reason = "no test case has a lesion and all images; use the fold `test`, or set split.test_fold"
            raise MissingInputError(reason, name="split.test_fold", sources=(str(self.options.cohort_path),))

    @cached_property
    def scorers(self) -> dict[tuple[Row, int, int], RuleScorer]:
        """The scorer of each row, decision table and seed. Those that share a network share a scorer."""
        config, scorers, by_name = self.config, {}, dict[str, tuple[Path, RuleScorer]]()
        compared_rows = [row for comparison in config.comparisons for row in comparison.rows]
        cells = list(product(config.rows, dict(config.numbers).values()))
        cells += product(compared_rows, config.compared_numbers)
        for (row, number), seed in product(cells, config.seeds):
            recipe = config.load_recipe(row.recipe, number, seed)
            name = f"{row.recipe.stem}{'' if recipe.rules.number is None else f'-rule-{number}'}-seed-{seed}"
            run = TrainingRun(recipe, self.output_directory / "models" / name, self.options)
            path, scorers[row, number, seed] = by_name.setdefault(name, (row.recipe, RuleScorer(run)))
            if not path.samefile(row.recipe):
                raise InvalidValueError(f"{row.recipe} has the name of {path}; rename one", name="recipe")
        return scorers

    @cached_property
    def runs(self) -> dict[Path, TrainingRun]:
        return {scorer.run.output_directory: scorer.run for scorer in self.scorers.values()}

    @cached_property
    def test_subjects(self) -> list[Subject]:
        """The test cases that have the images of every recipe."""
        recipes = [run.recipe for run in self.runs.values()]
        if len({recipe.split for recipe in recipes}) > 1 or recipes[0].split.cross_validate:
            raise InvalidValueError("all recipes need the same [split], with no cross_validate", name="split")
        cards = [scorer.plan.card for scorer in self.scorers.values()]
        names = tuple(dict.fromkeys(name for card in cards for name in card.network.modalities))
        widest = max(cards, key=lambda card: card.margin_mm + card.context_mm)
        card = widest.model_copy(update={"network": CombinerConfig(names)})
        recipe = recipes[0].model_copy(update={"model": card, "simulation": None})
        cohort = self.options.build_plan(recipe, include_test=True).cohort
        cohort.require_valid([], skip_bad=self.options.skip_bad)
        cohort.log_summary()
        return select_with_images(cohort.select_fold(TEST_FOLD), names)

    def evaluate_row(self, row: Row, number: int, area: str) -> tuple[RuleOutcome, list[RuleOrVote]]:
        """Return the outcome on the test cases, pooled over seeds, and each seed's rule."""
        outcomes, rules = [], []
        for scorer in (self.scorers[row, number, seed] for seed in self.config.seeds):
            rules.append(scorer.select_rule(row, number, area))
            outcomes += scorer.evaluate_rules(rules[-1:], self.test_subjects)
        return pool_outcomes(outcomes), rules
