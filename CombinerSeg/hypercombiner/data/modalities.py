"""The names of images, clinical values and zones."""

from hypercombiner.errors import InvalidValueError

MRI = ("t2w", "dwi", "adc")
MODALITIES = (*MRI, "pet")
DCE = ("ttp", "ktrans", "iaugc60", "ve", "ire", "me")
"""Perfusion maps, which only radiomics models and custom lesion models use."""
IMAGES = (*MODALITIES, *DCE)
RADIOMICS = "radiomics"
"""A radiomics model's tumour probability, as an input to a rule."""
RULE_INPUTS = (*MODALITIES, RADIOMICS)

CLINICAL_VALUES = {
    "age": ("Age, in years", 130),
    "psa": ("PSA, in ng/mL", 100_000),
    "uptake_minutes": ("PET uptake time, in minutes", 600),
    "activity_mbq": ("Injected activity, in MBq", 2000),
    "weight_kg": ("Body weight, in kg", 500),
    "height_cm": ("Height, in cm", 260),
}
"""The clinical values that a radiomics model may use, each with its description and its maximum."""

ADC_UNITS = (1.0, 1e3, 1e6)  # The factors from 10^-6 mm^2/s, 10^-3 mm^2/s and mm^2/s to the first.

PERIPHERAL, TRANSITION = 1, 2
ZONES = {PERIPHERAL: "peripheral", TRANSITION: "transition"}

_DISPLAY_NAMES = {"ktrans": "Ktrans", "iaugc60": "iAUGC60", "ve": "Ve", RADIOMICS: "Radiomics"}


def validate_clinical_value(name: str, value: float) -> float:
    description, maximum = CLINICAL_VALUES[name]
    if not 0 <= value <= maximum:
        raise InvalidValueError(f"{description}, must be from 0 to {maximum:,}, not {value:g}", name=name)
    return value


def get_display_name(name: str) -> str:
    """Return an input's name as reports show it, such as `T2W` for `t2w`."""
    return _DISPLAY_NAMES.get(name, name.upper() if name in IMAGES else name)
