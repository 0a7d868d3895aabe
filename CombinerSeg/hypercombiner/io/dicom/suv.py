"""Convert a PET series, in any supported units, to body-weight SUV."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from hypercombiner.data.modalities import CLINICAL_VALUES
from hypercombiner.data.volume import Array, Volume
from hypercombiner.errors import InvalidValueError, MissingInputError, add_error_context
from hypercombiner.io.dicom.attributes import Attributes
from hypercombiner.io.dicom.decay import DecayTiming
from hypercombiner.io.dicom.header import SliceHeader
from hypercombiner.io.dicom.quantitative_maps import QuantitativeMaps
from hypercombiner.io.dicom.series import Series
from hypercombiner.io.dicom.stack import SliceStack
from hypercombiner.quantitative.errors import SuvConversionError
from hypercombiner.quantitative.pet import CONVERSION_ADVICE, compute_normalising_mass

DOSE_IN_MBQ_NOTE = "PET: the dose in its tags is too small to be in Bq, and was read as MBq."
UNKNOWN_SEX_NOTE = "PET: the patient's sex is not stated, so the formula for males was used for SUV."
_PHILIPS_SUV_FACTOR, _PHILIPS_BQML_FACTOR = 0x70531000, 0x70531009
_CODED_UNITS = {"BQ/ML": "BQML", "G/ML": "GML", "CM2/ML": "CM2ML"}
_MIN_DOSE_VALUE = 30  # A smaller number may be in mCi.
# The description, the unit and the minimum of each value that the user can override.
_PARAMETERS = {
    "weight_kg": ("patient's weight", "kg", 2),
    "height_cm": ("patient's height", "cm", 50),
    "activity_mbq": ("injected dose", "MBq", 1),
    "uptake_minutes": ("time from injection to scan", "min", 0),
}


def read_suv(stack: SliceStack, overrides: Mapping[str, float]) -> QuantitativeMaps:
    """Read a PET stack as the volume `pet`. The clinical values in `overrides` replace those in the tags."""
    converter = SuvConverter(stack.series, overrides)
    with add_error_context(str(stack.series)):
        factors = converter.compute_factors(stack.slices)
    suv = Volume(np.multiply(stack.read_volume().array, factors[:, None, None], dtype=np.float32), stack.grid)
    source = f"{stack.series}, {stack.series.slice_count} slices"  # The stack itself may be cropped.
    return QuantitativeMaps({"pet": suv}, source, converter.notes, converter.clinical_values)


def is_attenuation_corrected(header: SliceHeader) -> bool:
    """Return False only if Corrected Image is present and omits attenuation."""
    return not header.corrections or "ATTN" in header.corrections


@dataclass(eq=False)
class SuvConverter:
    """The SUV conversion of one series, with notes on the values and assumptions that it used."""

    series: Series
    overrides: Mapping[str, float]
    _used_values: dict[str, str] = field(default_factory=dict)
    _assumptions: list[str] = field(default_factory=list)

    @property
    def clinical_values(self) -> dict[str, float]:
        """The clinical values in the tags of the first image."""
        if not (headers := self.series.headers[:1]):
            return {}
        values = _read_values(self._get_timing(headers[0], *Attributes.from_headers(headers)))
        return {name: v for name, v in values.items() if v is not None and v <= CLINICAL_VALUES[name][1]}

    @property
    def notes(self) -> tuple[str, ...]:
        note = f"PET was converted to body-weight SUV with: {'; '.join(self._used_values.values())}."
        return (note,) * bool(self._used_values) + tuple(dict.fromkeys(self._assumptions))

    def compute_factors(self, slices: Sequence[SliceHeader]) -> Array:
        """Return the factor from each slice's rescaled values to body-weight SUV."""
        return np.array(list(map(self._compute_factor, slices, Attributes.from_headers(slices))))

    def _compute_factor(self, header: SliceHeader, image: Attributes) -> float:
        if not is_attenuation_corrected(header) or image.get_text("AttenuationCorrected") == "NO":
            reason = "the PET is not corrected for attenuation; give the corrected series"
            raise SuvConversionError(reason, problem="attenuation")
        tag_values = _read_values(timing := self._get_timing(header, image))
        units, suv_type, scale = _get_units(header, image)
        if units == "BQML":
            weight, dose = (self._resolve_value(name, tag_values) for name in ("weight_kg", "activity_mbq"))
            is_in_mbq = dose == timing.tracer.get_number("RadionuclideTotalDose")
            # MBq is the standard unit only in an enhanced file.
            if is_in_mbq and "activity_mbq" not in self.overrides and header.frame_index is None:
                self._assumptions.append(DOSE_IN_MBQ_NOTE)
            if timing.get_correction() != "ADMIN":
                timing.get_half_life()  # Report a missing half-life first: no uptake time would help.
                dose *= timing.compute_decay_factor(60 * self._resolve_value("uptake_minutes", tag_values))
            return scale * weight / (1000 * dose)
        if suv_type == "BW":
            return scale
        weight, height = (self._resolve_value(name, tag_values) for name in ("weight_kg", "height_cm"))
        if (sex := image.get_text("PatientSex")) not in ("M", "F", "O") and suv_type != "BSA":
            self._assumptions.append(UNKNOWN_SEX_NOTE)
        return scale * weight / compute_normalising_mass(suv_type, weight, height, sex)

    def _get_timing(self, header: SliceHeader, image: Attributes) -> DecayTiming:
        tracers = image.get_items("RadiopharmaceuticalInformationSequence")
        if number := image.get_number(keyword := "RadiopharmaceuticalAgentNumber"):
            tracers = [tracer for tracer in tracers if tracer.get_number(keyword) in (number, None)]
        period, tracer = self.series.acquisition_period, next(iter(tracers), Attributes())
        return DecayTiming(image, tracer, header.acquisition_time, period[0] if period else None)

    def _resolve_value(self, name: str, tag_values: Mapping[str, float | None]) -> float:
        """Return the user's value for a parameter, or else that of the tags, and record it for the note."""
        description, unit, minimum = _PARAMETERS[name]
        tag_value, override = tag_values[name], self.overrides.get(name)
        if override is not None and override < minimum:
            reason = f"the {description} must be at least {minimum} {unit} for SUV, not {override:g}"
            raise InvalidValueError(reason, name=name, option=name)
        if (value := tag_value if override is None else override) is None:
            reason = f"SUV needs the {description} ({name}, in {unit}), but the tags have no plausible value"
            raise MissingInputError(reason, name=name, option=name)
        differs = tag_value and abs(value / tag_value - 1) > 0.01
        conflict = f", where the tags say {tag_value:.4g}" if differs else ""
        origin = "" if override is None else f" (as given{conflict})"
        self._used_values.setdefault(name, f"{description} {value:.4g} {unit}{origin}")
        return value


def _read_values(timing: DecayTiming) -> dict[str, float | None]:
    """Return the plausible values in the tags. Grams, centimetres and MBq are recognised by magnitude."""

    def find_plausible(name: str, value: float | None, *scales: float) -> float | None:
        candidates = (value * scale for scale in scales if value is not None)
        return next((x for x in candidates if _PARAMETERS[name][2] <= x <= CLINICAL_VALUES[name][1]), None)

    uptake_time, dose = timing.get_uptake_time(), timing.tracer.get_number("RadionuclideTotalDose") or 0
    return {
        "weight_kg": find_plausible("weight_kg", timing.image.get_number("PatientWeight"), 1, 1e-3),
        "height_cm": find_plausible("height_cm", timing.image.get_number("PatientSize"), 100, 1),
        "activity_mbq": find_plausible("activity_mbq", dose, 1e-6, 1) if dose >= _MIN_DOSE_VALUE else None,
        "uptake_minutes": uptake_time and uptake_time / 60,
    }


def _get_units(header: SliceHeader, image: Attributes) -> tuple[str, str, float]:
    """Return `BQML` or `GML`, the SUV type, and the factor from the rescaled values to those units."""
    units, suv_type, scale = image.get_text("Units"), image.get_text("SUVType"), 1.0
    unit_item = image.get_first_item("MeasurementUnitsCodeSequence")
    code = unit_item.get_text("CodeValue") or unit_item.get_text("LongCodeValue")  # g/ml{SUVlbm(Janma)}
    if not units and (units := _CODED_UNITS.get(re.sub(r"\{.*\}", "", code), "")):
        suv_type = re.sub(r"[()]|\}.*", "", code.partition("{SUV")[2]) or suv_type
        # A real-world mapping starts from the stored values, so it replaces the rescale.
        scale = (image.get_number("RealWorldValueSlope") or 0) / header.rescale[0]
        intercept = image.get_number("RealWorldValueIntercept") or 0
        if scale <= 0 or not np.isclose(intercept, scale * header.rescale[1]):
            reason = f"the real-world value mapping uses a table or an offset; {CONVERSION_ADVICE}"
            raise SuvConversionError(reason, problem="units")
    if units == "CNTS" and "PHILIPS" in image.get_text("Manufacturer"):
        if (factor := image.get_number(_PHILIPS_BQML_FACTOR) or 0) > 0:
            return "BQML", "", factor
        if (factor := image.get_number(_PHILIPS_SUV_FACTOR) or 0) > 0:
            return "GML", suv_type or "BW", factor
    if units == "CM2ML":
        return "GML", "BSA", scale
    if units not in ("BQML", "GML"):
        name = units if units.isalnum() and len(units) < 9 else "unknown units"  # Never repeat free text.
        finding = f"is in {name}, with no calibration to activity" if units else "has no Units (0054,1001)"
        raise SuvConversionError(f"the PET {finding}; {CONVERSION_ADVICE}", problem="units")
    return units, suv_type or "BW", scale
