"""Read values that Siemens, GE, Philips, Canon and UIH store outside the standard tags."""

import re
import struct
from collections.abc import Iterator
from contextlib import suppress

from hypercombiner.io.dicom.tags import PrivateTag, Tags

_SIEMENS, _CSA = ("SIEMENS MR HEADER", "SIEMENS"), ("SIEMENS CSA HEADER", "SIEMENS")
_PHILIPS, _PHILIPS_MR = ("PHILIPS IMAGING DD 001", "PHILIPS"), ("PHILIPS MR IMAGING DD 001", "PHILIPS")
_UIH = ("IMAGE PRIVATE HEADER", "UIH")

_B_VALUES = (
    PrivateTag(0x0019100C, "IS", *_SIEMENS),
    PrivateTag(0x20011003, "FL", *_PHILIPS),
    PrivateTag(0x00651009, "FD", *_UIH),
)
_GE_B_VALUE = PrivateTag(0x00431039, "IS", "GEMS_PARM_01", "GE")
_GRADIENTS = (
    [PrivateTag(0x0019100E, "FD", *_SIEMENS)],
    [PrivateTag(tag, "DS", "GEMS_ACQU_01", "GE") for tag in (0x001910BB, 0x001910BC, 0x001910BD)],
    [PrivateTag(tag, "FL", *_PHILIPS_MR) for tag in (0x200510B0, 0x200510B1, 0x200510B2)],
    [PrivateTag(0x00651037, "FD", *_UIH)],
)
_SLICE_COUNTS = (PrivateTag(0x0021104F, "SS", "GEMS_RELA_01", "GE"), PrivateTag(0x20011018, "SL", *_PHILIPS))
_CSA_IMAGE, _CSA_SERIES = PrivateTag(0x00291010, "OB", *_CSA), PrivateTag(0x00291020, "OB", *_CSA)
_GE_COMPONENT = PrivateTag(0x0043102F, "SS", "GEMS_PARM_01", "GE")
_PHILIPS_SCALE_SLOPE = PrivateTag(0x2005100E, "FL", *_PHILIPS_MR)
_CANON_COMMENT = re.compile(r"b={0}(?:\({0},{0},{0}\))?".format(r" *(-?\d+\.?\d*) *"))
# `*ep_b800t` states one b-value. `*ep_b50_800` states only the range that an image was calculated from.
_SIEMENS_SEQUENCE_B_VALUE = re.compile(r"(?:ep|re)_b(\d+)(?![\d_])")

PHILIPS_FRAME = PrivateTag(0x2005140F, "SQ", "PHILIPS MR IMAGING DD 005", "PHILIPS")
SIEMENS_TILE_COUNT = PrivateTag(0x0019100A, "US", *_SIEMENS)
UIH_TILES = PrivateTag(0x00651051, "SQ", *_UIH)


def get_b_value(tags: Tags) -> float | None:
    """Return the b-value in s/mm². It is None, not 0, if the file does not state one."""
    return next((float(round(b)) for b in _find_b_values(tags) if b is not None and 0 <= b < 1e5), None)


def _find_b_values(tags: Tags) -> Iterator[float | None]:
    """Yield the b-value from each tag that may store it, most reliable first."""
    yield tags.get_number("DiffusionBValue", "FD")
    yield next((value for tag in _B_VALUES if (value := tags.get_number(tag)) is not None), None)
    # GE uses a general-purpose field, to which some diffusion series add 10^9.
    if (value := tags.get_number(_GE_B_VALUE)) is not None and (
        "EP" in tags.get_codes("ScanningSequence") or tags.get_text("EchoPlanarPulseSequence") == "YES"
    ):
        yield value % 1e9
    yield from get_csa_numbers(tags, "B_value")[:1]
    if match := _SIEMENS_SEQUENCE_B_VALUE.search(tags.get_text("SequenceName")) or _match_canon_comment(tags):
        yield float(match[1])


def _match_canon_comment(tags: Tags) -> re.Match[str] | None:
    comment = tags.get_text("ImageComments")
    return _CANON_COMMENT.match(comment) if comment and omits_zero_b(tags.manufacturer) else None


def omits_zero_b(manufacturer: str) -> bool:
    """Return True for Canon, formerly Toshiba, which tags only images that have diffusion weighting."""
    return manufacturer.upper().startswith(("CANON", "TOSHIBA"))


def get_gradient(tags: Tags) -> tuple[float, ...]:
    """Return the diffusion direction in the vendor's axes. It is empty for a trace image, or if unknown."""
    if tags.get_text("DiffusionDirectionality") in ("ISOTROPIC", "NONE"):
        return ()
    comment = _match_canon_comment(tags)
    for vector in (
        tags.get_numbers("DiffusionGradientOrientation", "FD"),
        *([value for tag in components for value in tags.get_numbers(tag)] for components in _GRADIENTS),
        get_csa_numbers(tags, "DiffusionGradientDirection"),
        [float(component) for component in comment.groups()[1:] if component] if comment else (),
    ):
        if len(vector) == 3 and any(vector):
            return tuple(round(value, 3) for value in vector)
    return ()


def get_slice_count(tags: Tags) -> int | None:
    """Return the prescribed number of slices, or else the number of images, which is a multiple of it."""
    for tag in _SLICE_COUNTS:
        if count := tags.get_integer(tag):
            return count
    if match := re.search(rb"sSliceArray\.lSize\s*=\s*(\d+)", tags.get_bytes(_CSA_SERIES)):
        return int(match[1])
    return tags.get_integer("ImagesInAcquisition")


def is_magnitude(tags: Tags) -> bool:
    """Return False for a phase, real or imaginary image."""
    component = tags.get_text("ComplexImageComponent")
    return component in ("", "MAGNITUDE", "MIXED") and not tags.get_integer(_GE_COMPONENT)


def get_signal_scale(tags: Tags, rescale_slope: float) -> float:
    """Return the divisor that makes Philips' rescaled values comparable between images, or 1 for others."""
    return slope * rescale_slope if (slope := tags.get_number(_PHILIPS_SCALE_SLOPE)) else 1


def get_csa_numbers(tags: Tags, name: str) -> list[float]:
    """Return the values of a field in Siemens' CSA image header."""
    data, values = tags.get_bytes(_CSA_IMAGE), []
    if (start := data.find(name.encode() + b"\0")) >= 0:
        # A field is a 64-byte name, a 20-byte header and items. An item is a 16-byte header and padded text.
        with suppress(struct.error, ValueError):  # An empty item ends the values.
            offset = start + 84
            for _ in range(struct.unpack_from("<L", data, start + 76)[0]):
                (length,) = struct.unpack_from("<L", data, offset + 4)
                values.append(float(data[offset + 16 : offset + 16 + length].partition(b"\0")[0]))
                offset += 16 + length + -length % 4
    return values
