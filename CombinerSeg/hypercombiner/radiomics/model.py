"""Radiomics model files: plain arrays in safetensors format. Loading one imports neither numba nor torch."""

from dataclasses import dataclass, fields
from pathlib import Path

from hypercombiner.data.modalities import CLINICAL_VALUES
from hypercombiner.data.volume import Array
from hypercombiner.models.files import ModelFileError, read_model_file, resolve_model_path, write_model_file
from hypercombiner.models.metadata import ModelMetadata
from hypercombiner.radiomics import BUNDLED_RADIOMICS_MODELS
from hypercombiner.radiomics.card import RadiomicsCard, get_source_images
from hypercombiner.radiomics.classifiers import CLASSIFIERS, Classifier

MODEL_FILE_NAME = "radiomics.safetensors"
MAX_BYTES = 200_000_000


@dataclass(frozen=True, eq=False)
class RadiomicsModel(ModelMetadata[RadiomicsCard]):
    """A tumour classifier and an optional grade classifier. Both take the card's features."""

    tumour_classifier: Classifier
    grade_classifier: Classifier | None = None

    @property
    def required_images(self) -> tuple[str, ...]:
        return get_source_images(self.card.features)

    @property
    def required_values(self) -> tuple[str, ...]:
        """The names of the clinical values among the features."""
        return tuple(name for name in CLINICAL_VALUES if name in self.card.features)

    @property
    def predicts_grade(self) -> bool:
        return self.grade_classifier is not None

    @property
    def feature_importances(self) -> list[tuple[str, float]]:
        """(feature, importance) pairs, most important first."""
        return sorted(zip(self.card.features, self.card.importance, strict=True), key=lambda pair: -pair[1])


def load_radiomics_model(name: str | Path) -> RadiomicsModel:
    """Load a model from a bundled model's name, a model file or a training output directory."""
    bundled = {name: f"radiomics-{name}.safetensors" for name in BUNDLED_RADIOMICS_MODELS}
    path = resolve_model_path(name, bundled, MODEL_FILE_NAME)
    return read_model_file(path, [RadiomicsCard], _build_model, max_bytes=MAX_BYTES)


def save_radiomics_model(model: RadiomicsModel, path: Path) -> None:
    arrays: dict[str, Array] = {}
    for role, classifier in {"tumour": model.tumour_classifier, "grade": model.grade_classifier}.items():
        if classifier:
            arrays |= {f"{role}.{name}": array for name, array in vars(classifier).items()}
    write_model_file(path, model.card, arrays)


def _build_model(card: RadiomicsCard, arrays: dict[str, Array]) -> RadiomicsModel:
    if not card.features:
        raise ModelFileError("the model card lists no features", problem="card")

    def build_classifier(role: str) -> Classifier:
        classifier_type = CLASSIFIERS[card.classifier]
        classifier = classifier_type(*(arrays[f"{role}.{field.name}"] for field in fields(classifier_type)))
        classifier.validate_arrays(len(card.features))
        return classifier

    has_grade = any(name.startswith("grade.") for name in arrays)
    return RadiomicsModel(card, build_classifier("tumour"), build_classifier("grade") if has_grade else None)
