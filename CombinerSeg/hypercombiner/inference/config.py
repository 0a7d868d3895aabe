"""The options of an inference run. This module imports neither torch nor pydantic."""

from dataclasses import dataclass
from pathlib import Path

from hypercombiner.radiomics import BUNDLED_RADIOMICS_MODELS, get_required_images
from hypercombiner.significance import BUNDLED_CLASSIFIERS, DEFAULT_CLASSIFIER


@dataclass(frozen=True)
class InferenceConfig:
    """The arguments of a `Runner`, in a form that can be hashed and sent to another process.

    A model given as a string becomes a Path unless it names a bundled model. An empty string becomes None.
    """

    model: Path | str | None = None
    """A model file or directory that replaces the bundled anatomy model, lesion model, or both."""
    device: str = "auto"
    radiomics: Path | str | None = None
    register: str | None = None
    """The method that registers the diffusion images to the T2W. None selects the lesion model's method, and
    "none" only measures the offset."""
    significance: Path | str = DEFAULT_CLASSIFIER
    smooth: bool = False

    def __post_init__(self) -> None:
        bundled = {"model": (), "radiomics": BUNDLED_RADIOMICS_MODELS, "significance": [*BUNDLED_CLASSIFIERS]}
        for name, bundled_names in bundled.items():
            if (value := getattr(self, name)) not in bundled_names:
                object.__setattr__(self, name, Path(value) if value else getattr(InferenceConfig, name))

    def find_extra_images(self) -> tuple[str, ...]:
        """Return the images to load on request: the radiomics model's, and PD for a custom classifier."""
        classifier_images = ("pd",) if isinstance(self.significance, Path) else ()
        return (*get_required_images(self.radiomics), *classifier_images)
