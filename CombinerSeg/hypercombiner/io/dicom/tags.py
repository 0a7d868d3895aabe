"""A lazy parser of DICOM data elements (PS3.5, section 7).

pydicom creates an object for every element and every sequence item. That takes several times as long, and
parsing dominates the time to index a study. This parser records only offsets, and decodes a value on request.
"""

from __future__ import annotations

import math
import struct
import warnings
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from pydicom import charset, uid, valuerep
from pydicom.datadict import keyword_dict

from hypercombiner.io.dicom.files import MAX_FILE_BYTES

PIXEL_DATA, UNDEFINED_LENGTH = 0x7FE00010, 0xFFFFFFFF
_ITEM_ELEMENT, _DELIMITER_GROUP = 0xE000, 0xFFFE
_VRS = frozenset(vr.value.encode() for vr in valuerep.STANDARD_VR)
_LONG_VRS = frozenset(vr.value.encode() for vr in valuerep.EXPLICIT_VR_LENGTH_32)
_STRUCT_CODES = {b"US": "H", b"SS": "h", b"UL": "L", b"SL": "l", b"FL": "f", b"FD": "d"}
# By byte order: unpackers for an explicit-VR element header, an implicit-VR one, and a 32-bit length.
_UNPACKERS = {order: [struct.Struct(order + f).unpack_from for f in ("HH2sH", "HHL", "L")] for order in "<>"}
_IMPLICIT_VR = b""
_ABSENT_ELEMENT = _IMPLICIT_VR, 0, 0


class PrivateTag(NamedTuple):
    """A vendor's tag. `tag` has the usual block number, but the private creator determines the actual one."""

    tag: int
    vr: str
    creator: str
    manufacturer: str
    """A prefix of Manufacturer, which identifies the tag if an anonymiser removed its creator."""


type Key = str | int | PrivateTag


class Tags:
    """A data set, with values by keyword, tag number or `PrivateTag`. An absent or malformed tag is empty."""

    def __init__(self, data: bytes, byte_order: str = "<", start: int = 0) -> None:
        self.data, self.byte_order, self.start = data, byte_order, start
        self.elements: dict[int, tuple[bytes, int, int]] = {}  # VR, value offset, value length
        self._items: dict[int, list[Tags]] = {}
        self._private_blocks: dict[tuple[int, str], int] | None = None  # by group and creator

    @property
    def manufacturer(self) -> str:
        return self.get_text("Manufacturer").upper()

    def parse_elements(self, end: int, *, explicit: bool = True, stop_tag: int = 1 << 32) -> int:
        """Record the elements up to offset `end`, an item delimiter or `stop_tag`. Return the offset reached.

        Raises struct.error if the data is truncated, and ValueError if it is not DICOM.
        """
        data, offset, elements = self.data, self.start, self.elements
        unpack_explicit, unpack_implicit, unpack_length = _UNPACKERS[self.byte_order]
        # A PACS that does not know a sequence forwards its items with implicit VRs.
        explicit, vr = explicit and data[offset + 4 : offset + 6] in _VRS, _IMPLICIT_VR
        while offset < end:
            if explicit:
                group, element, vr, length = unpack_explicit(data, offset)
            else:
                group, element, length = unpack_implicit(data, offset)
            offset += 8
            if group == _DELIMITER_GROUP:
                break
            if vr in _LONG_VRS:
                (length,) = unpack_length(data, offset)
                offset += 4
            elif not (group or element or length):
                raise ValueError(f"zeros instead of a tag before offset {offset}")
            elements[tag := group << 16 | element] = vr, offset, length
            if tag == stop_tag:
                break
            if length == UNDEFINED_LENGTH:
                self._items[tag], offset = self._parse_items(offset, UNDEFINED_LENGTH, explicit)
            else:
                offset += length
        return offset

    def get_items(self, key: Key) -> list[Tags]:
        """Return the items of a sequence."""
        tag = self._resolve_tag(key)
        if tag not in self._items and tag in self.elements:
            vr, start, length = self.elements[tag]
            self._items[tag], _ = self._parse_items(start, start + length, vr != _IMPLICIT_VR)
        return self._items.get(tag, [])

    def merge_items(self, items: list[Tags]) -> Tags:
        """Return one flat data set of these tags and of nested `items`. Later items take precedence."""
        merged = Tags(self.data, self.byte_order)
        for item in (self, *items):
            merged.elements |= item.elements
            merged._items |= item._items
        return merged

    def filter_tags(self, predicate: Callable[[int], object]) -> Tags:
        filtered = self.merge_items([])
        filtered.elements = {tag: element for tag, element in self.elements.items() if predicate(tag)}
        return filtered

    def get_bytes(self, key: Key) -> bytes:
        _, start, length = self.elements.get(self._resolve_tag(key), _ABSENT_ELEMENT)
        return self.data[start : start + length]

    def get_text(self, key: Key) -> str:
        _, start, length = self.elements.get(self._resolve_tag(key), _ABSENT_ELEMENT)
        return self.data[start : start + length].decode("latin-1").strip("\0 ") if length else ""

    def decode_text(self, key: Key) -> str:
        """Return free text, decoded with the file's Specific Character Set."""
        if (text := self.get_text(key)).isascii():
            return text
        with warnings.catch_warnings(action="ignore"):
            encodings = charset.convert_encodings(self.get_text("SpecificCharacterSet").split("\\"))
            return charset.decode_bytes(self.get_bytes(key), encodings, valuerep.TEXT_VR_DELIMS).strip("\0 ")

    def get_codes(self, key: Key) -> frozenset[str]:
        """Return the values of a multi-valued code string, in upper case."""
        return _split_codes(self.get_text(key))

    def get_numbers(self, key: Key, default_vr: str = "DS") -> tuple[float, ...]:
        """Return finite values. `default_vr` applies if the file has no VR, as for forwarded private tags."""
        if not (element := self.elements.get(self._resolve_tag(key))):
            return ()
        vr, start, length = element
        if vr in (_IMPLICIT_VR, b"UN", b"OB"):
            vr = (key.vr if isinstance(key, PrivateTag) else default_vr).encode()
        return _decode_numbers(self.data[start : start + length], vr, self.byte_order)

    def get_number(self, key: Key, default_vr: str = "DS") -> float | None:
        return values[0] if (values := self.get_numbers(key, default_vr)) else None

    def get_integer(self, key: Key, default_vr: str = "IS") -> int | None:
        return int(values[0]) if (values := self.get_numbers(key, default_vr)) else None

    def _parse_items(self, offset: int, end: int, explicit: bool) -> tuple[list[Tags], int]:
        items, unpack_implicit = [], _UNPACKERS[self.byte_order][1]
        while offset < end:
            _, element, length = unpack_implicit(self.data, offset)
            offset += 8
            if element != _ITEM_ELEMENT:
                break
            items.append(item := Tags(self.data, self.byte_order, offset))
            if length == UNDEFINED_LENGTH:
                offset = item.parse_elements(UNDEFINED_LENGTH, explicit=explicit)
            else:
                offset += length
                with suppress(struct.error, ValueError):  # The compressed pixels of an icon are items too.
                    item.parse_elements(offset, explicit=explicit)
        return items, offset

    def _resolve_tag(self, key: Key) -> int:
        """Return the tag number for a key, or -1 for a private tag whose block is absent."""
        if isinstance(key, str):
            return keyword_dict[key]
        if isinstance(key, int):
            return key
        if self._private_blocks is None:
            creators = [tag for tag in self.elements if tag & 0x1FF00 == 0x10000]
            self._private_blocks = {(tag >> 16, self.get_text(tag).upper()): tag & 0xFF for tag in creators}
        if block := self._private_blocks.get((key.tag >> 16, key.creator)):
            return key.tag & 0xFFFF00FF | block << 8
        is_orphan = key.tag in self.elements and not self.get_text(key.tag & 0xFFFF0000 | key.tag >> 8 & 0xFF)
        return key.tag if is_orphan and self.manufacturer.startswith(key.manufacturer) else -1


@lru_cache(maxsize=256)  # Most values repeat from slice to slice.
def _decode_numbers(data: bytes, vr: bytes, byte_order: str) -> tuple[float, ...]:
    try:
        if code := _STRUCT_CODES.get(vr):
            count = len(data) // struct.calcsize("<" + code)
            values = tuple(map(float, struct.unpack(f"{byte_order}{count}{code}", data)))
        else:
            values = tuple(map(float, data.rstrip(b"\0").split(b"\\")))
    except (ValueError, struct.error):
        return ()
    return values if all(map(math.isfinite, values)) else ()


@lru_cache(maxsize=256)
def _split_codes(text: str) -> frozenset[str]:
    return frozenset(code.strip() for code in text.upper().split("\\") if code)


def has_dicom_signature(data: bytes) -> bool:
    """Return whether `data` starts a DICOM file, or a data set without a preamble, as old archives store."""
    is_bare_dataset = data[:2] == b"\x08\0" and data[2:4] in (b"\0\0", b"\x01\0", b"\x05\0", b"\x08\0")
    return is_bare_dataset or data[128:132] == b"DICM"


def read_file_meta(data: bytes) -> tuple[Tags, Tags]:
    """Return the parsed file meta information, and the data set, which is not yet parsed."""
    offset = 132 if data[128:132] == b"DICM" else 0
    meta = Tags(data, start=offset)
    while data[offset : offset + 2] == b"\x02\0":  # The group length is often wrong or absent.
        meta.start = offset
        offset = meta.parse_elements(offset + 1)
    syntax = meta.get_text("TransferSyntaxUID")
    if syntax == uid.DeflatedExplicitVRLittleEndian:
        # A blank slice may compress a thousandfold, but no large image compresses a hundredfold.
        max_bytes = min((8 << 20) + 100 * len(data), MAX_FILE_BYTES)
        return meta, Tags(zlib.decompressobj(-zlib.MAX_WBITS).decompress(data[offset:], max_bytes))
    return meta, Tags(data, ">" if syntax == uid.ExplicitVRBigEndian else "<", offset)
