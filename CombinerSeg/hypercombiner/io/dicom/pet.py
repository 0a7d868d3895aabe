"""Select the PET series of a study."""

from hypercombiner.io.dicom.series import Series
from hypercombiner.io.dicom.stack import SliceStack, stack_slices
from hypercombiner.io.dicom.suv import is_attenuation_corrected
from hypercombiner.io.errors import SelectionError


def filter_pet_series(study: list[Series]) -> list[Series]:
    return [series for series in study if series.modality == "PT"]


def select_pet(study: list[Series]) -> SliceStack:
    """Select the one attenuation-corrected PET volume. Use `read_suv` to read it in SUV."""
    pets = filter_pet_series(study)
    pets = [pet for pet in pets if is_attenuation_corrected(pet.first_header) and _is_volume(pet)] or pets
    if not pets:
        raise SelectionError("the input has no PET series", problem="not_found")
    if len(pets) > 1:
        reason = f"the input has {len(pets)} PET series; select one by its number:"
        raise SelectionError("\n  ".join([reason, *map(str, pets)]), problem="ambiguous", option="series")
    return stack_slices(pets[0], "pet")


def _is_volume(series: Series) -> bool:
    """Return False for a projection, a fused view or a screen capture."""
    is_rendering = series.content == "other" or series.first_header.is_colour
    return not is_rendering and any(header.has_geometry for header in series.headers)
