"""The Markdown card of a zone or lesion model."""

from pathlib import Path

from hypercombiner.data.modalities import get_display_name
from hypercombiner.evaluation.ground_truth import PICAI_MIN_IOU
from hypercombiner.evaluation.overlap import MIN_OVERLAP
from hypercombiner.models.cards import AnatomyCard, LesionCard
from hypercombiner.utils.text import format_list
from hypercombiner_training.reporting.markdown import format_card_page, format_metrics
from hypercombiner_training.segmentation.recipe import SegmentationRecipe


def format_model_card(card: AnatomyCard | LesionCard, model_file: Path) -> str:
    training, validation = card.training_patients, card.validation_patients
    facts = {"Patients": f"{len(training)} training, {len(validation)} validation"}
    if isinstance(card, LesionCard):
        facts |= {
            "Modalities": ", ".join(card.network.modalities),
            "Conditioning": f"`{card.network.conditioning}`",
            "Threshold": f"{card.threshold:g}",
            "Search region": f"the gland and a margin of {card.margin_mm:g} mm",
            "Minimum lesion volume": f"{card.smallest_lesion_ml:g} mL",
            "Default registration": card.registration,
        }
        for defaults in card.defaults:
            names = format_list(map(get_display_name, defaults.inputs))
            facts[f"Default rule for {names}"] = defaults.zonal_rule.words()
    else:
        facts["Threshold"] = "0.5 for the gland; each gland voxel gets the more probable zone"
    method = card.method or "Metrics are from the validation patients, who were not used for training."
    return format_card_page(card, model_file, facts, format_metrics(card, method))


def describe_validation(recipe: SegmentationRecipe, fold_count: int, *, reused: bool) -> str:
    """Return a card's `method`. `reused` means that a pretrained model has the same validation patients."""
    sentences = ["Metrics are from the validation patients, who were not used for training."]
    if recipe.split.cross_validate:
        sentences = [
            f"Metrics are from {fold_count}-fold cross-validation by patient.",
            "The model is the ensemble of those networks, which itself has no independent estimate."
            if recipe.ensemble
            else "The saved network was then trained on all folds, so the metrics describe its recipe.",
        ]
    if reused:
        sentences.append("A pretrained model was tuned on these patients, which biases the metrics upward.")
    if isinstance(recipe.model, LesionCard):
        if recipe.calibrate:
            same = "the same patients, which biases the metrics upward"
            basis = "the other folds" if recipe.split.cross_validate else same
            sentences.append(f"Any sensitivity offsets and threshold were selected on {basis}.")
        sentences.append(f"A lesion is detected when predictions cover more than {MIN_OVERLAP:.0%} of it.")
        if recipe.defaults:
            sentences.append(
                "Under a default rule, which was selected on the other folds, a hit needs an IoU of "
                f"{PICAI_MIN_IOU} with either outline of a significant finding."
            )
    return " ".join(sentences)
