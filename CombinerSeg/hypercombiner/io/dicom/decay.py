"""Radioactive decay between the injection and the reference time of a PET image. Durations are in seconds."""

import math
import re
from dataclasses import dataclass
from datetime import datetime, timedelta

from hypercombiner.io.dicom.attributes import Attributes
from hypercombiner.quantitative.errors import SuvConversionError

_HALF_LIVES = {r"18\W*F|F\D*18": 6586.2, r"68\W*GA|GA\D*68": 4057.7}  # by the pattern of the nuclide's name
_SCAN_START_TAGS = {"SIEMENS": 0x00711022, "CPS": 0x00711022, "CTI": 0x00711022, "GE": 0x0009100D}
_DAY = 86_400
_SHORT_HALF_LIFE = 3 * 3600  # A tracer with a shorter half-life is never scanned a day after its injection.
_MAX_HALF_LIVES = 6
_MIN_UPTAKE_TIME, _MAX_SHORT_LIVED_UPTAKE_TIME = 60, 6 * 3600


@dataclass(frozen=True)
class DecayTiming:
    """The tags and times that determine the decay correction of one image."""

    image: Attributes
    tracer: Attributes
    acquisition_time: datetime | None
    first_acquisition_time: datetime | None
    """The earliest acquisition time of the series."""

    def get_correction(self) -> str:
        """Return the time that the scanner corrected the activity to: `ADMIN`, `START` or `NONE`."""
        enhanced = {"YES": "START", "NO": "NONE"}.get(self.image.get_text("DecayCorrected"))
        if (correction := self.image.get_text("DecayCorrection") or enhanced) in ("ADMIN", "START", "NONE"):
            return correction
        raise SuvConversionError("Decay Correction (0054,1102) is missing or invalid", problem="correction")

    def get_half_life(self) -> float:
        if (half_life := self.tracer.get_number("RadionuclideHalfLife") or 0) > 0:
            return half_life
        nuclide = self.tracer.get_first_item("RadionuclideCodeSequence").get_text("CodeMeaning")
        for pattern, half_life in _HALF_LIVES.items():
            if re.search(pattern, nuclide):
                return half_life
        raise SuvConversionError("Radionuclide Half Life (0018,1075) is missing", problem="half_life")

    def get_uptake_time(self) -> float | None:
        """Return the time from injection to scan start, or None if the tags are missing or implausible."""
        try:
            start, half_life = self._get_scan_start(), self.get_half_life()
        except SuvConversionError:
            return None
        if not start:
            return None
        injections = [self.tracer.with_fallback(self.image).get_datetime("RadiopharmaceuticalStartDateTime")]
        max_uptake_time = _MAX_HALF_LIVES * half_life
        # For a short-lived tracer the time of day suffices, and anonymisers shift only some of the dates.
        if is_short_lived := half_life < _SHORT_HALF_LIFE:
            injections.append(self.tracer.get_datetime("RadiopharmaceuticalStartTime", "20000101"))
            max_uptake_time = min(max_uptake_time, _MAX_SHORT_LIVED_UPTAKE_TIME)
        # If nobody entered the injection time, the tag holds midnight or the time of the scan.
        for injection in filter(None, injections):
            spans = ((t - injection).total_seconds() for t in (start, self.first_acquisition_time or start))
            to_start, to_first_image = (span % _DAY if is_short_lived else span for span in spans)
            if 0 <= to_start <= max_uptake_time and max(to_start, to_first_image) >= _MIN_UPTAKE_TIME:
                return to_start
        return None

    def compute_decay_factor(self, uptake_time: float) -> float:
        """Return the fraction of the injected activity that remained at the image's reference time."""
        elapsed, half_life = uptake_time, self.get_half_life()
        if self.get_correction() == "NONE":
            acquired, first = self.acquisition_time, self.first_acquisition_time
            if not (acquired and first and (mean_time := self._get_mean_activity_time())):
                reason = "the series is not corrected for decay, and lacks frame times or durations"
                raise SuvConversionError(reason, problem="timing")
            elapsed += (acquired - first).total_seconds() % _DAY + mean_time
        if elapsed > 2 * _MAX_HALF_LIVES * half_life:
            reason = f"the half-life of {half_life:g} s is too short for a scan after {elapsed:.0f} s"
            raise SuvConversionError(reason, problem="half_life")
        return math.exp(-math.log(2) * elapsed / half_life)

    def _get_scan_start(self) -> datetime | None:
        """Return the start of the scan. For `START`, it is the time that the scanner corrected to."""
        image, first = self.image, self.first_acquisition_time
        if self.get_correction() != "START":
            return first
        manufacturer = image.get_text("Manufacturer")
        vendor = next((name for name in _SCAN_START_TAGS if manufacturer.startswith(name)), None)
        standard_start = image.get_datetime("DecayCorrectionDateTime")
        if start := standard_start or (vendor and image.get_datetime(_SCAN_START_TAGS[vendor])):
            return start
        if not (first and self.acquisition_time):
            return None  # Series Time alone may be that of a later reconstruction.
        series_time = image.get_datetime("SeriesTime", f"{first:%Y%m%d}")
        lead_time = (first - series_time).total_seconds() % _DAY if series_time else _DAY
        if series_time and min(lead_time, _DAY - lead_time) < 1:
            return series_time
        offset_ms = image.get_number("FrameReferenceTime")
        mean_time = 0 if vendor == "GE" else self._get_mean_activity_time()
        if offset_ms is not None and mean_time is not None and abs(offset_ms) < 1000 * _DAY:
            return self.acquisition_time + timedelta(seconds=mean_time - offset_ms / 1000)
        return first - timedelta(seconds=lead_time if lead_time < _DAY / 2 else 0)

    def _get_mean_activity_time(self) -> float | None:
        """Return the time into the frame at which the activity equalled its mean over the frame."""
        get_number = self.image.get_number
        duration_ms = get_number("ActualFrameDuration") or get_number("FrameAcquisitionDuration")
        if not duration_ms or not 0 < duration_ms < 1000 * _DAY:
            return None
        rate = math.log(2) / self.get_half_life()
        exponent = rate * duration_ms / 1000
        return math.log(exponent / -math.expm1(-exponent)) / rate
