"""Markdown tables and model cards."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from hypercombiner.models.metadata import BaseCard
from hypercombiner.utils.digest import hash_file


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows])


def format_metrics(card: BaseCard, method: str) -> list[str]:
    """Return the paragraphs of a card's section on its validation metrics."""
    rows = ((name, f"{value:.3f}") for name, value in card.figures.items())
    return ["## Validation metrics", method, format_table(("Metric", "Value"), rows)]


def format_card_page(card: BaseCard, model_file: Path, facts: dict[str, str], paragraphs: list[str]) -> str:
    """Return a model card: the fields of all models, then `facts` as table rows, then `paragraphs`."""
    rows = {
        "File": f"`{model_file.name}`, format {card.format_version}",
        "SHA-256": f"`{hash_file(model_file)}`",
        "Licence": card.licence,
        "Voxel size": " x ".join(f"{size:g}" for size in card.spacing[::-1]) + " mm",
    }
    table = format_table(("Item", "Value"), (rows | facts).items())
    head = [f"# {card.name}", f"For research only. {card.limits}", table]
    return "\n\n".join([*head, "## Training data", card.training_data, *paragraphs]) + "\n"
