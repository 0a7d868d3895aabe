"""Split files that hold several slices: enhanced multi-frame DICOM, and Siemens or UIH mosaics."""

import math
from typing import NamedTuple

import numpy as np
from pydicom.tag import Tag

from hypercombiner.io.dicom import vendors
from hypercombiner.io.dicom.tags import Tags

_FUNCTIONAL_GROUPS = """
    FrameContent PlanePosition PlaneOrientation PixelMeasures PixelValueTransformation RealWorldValueMapping
    MRImageFrameType CTImageFrameType PETFrameType MRTimingAndRelatedParameters MREcho MRModifier MRDiffusion
"""
_GROUP_SEQUENCES = [f"{group}Sequence" for group in _FUNCTIONAL_GROUPS.split()]
# A legacy converted file keeps the other tags of its classic sources here, including their identifiers.
_CONVERTED_SEQUENCES = [f"Unassigned{scope}ConvertedAttributesSequence" for scope in ("Shared", "PerFrame")]
_IDENTIFIERS = frozenset(map(Tag, ("SOPInstanceUID", "SeriesInstanceUID", "SeriesNumber")))


class Tile(NamedTuple):
    """One slice of a mosaic. The fields are named as in `SliceHeader`."""

    tile_origin: tuple[int, int]
    shape: tuple[int, int]
    position: tuple[float, ...]


def get_frame_tags(tags: Tags) -> list[Tags]:
    """Return the tags of each frame of an enhanced file, flattened as in a classic file."""
    shared = [item for g in tags.get_items("SharedFunctionalGroupsSequence") for item in _get_items(g)]
    common = tags.merge_items(shared) if shared else tags
    return [common.merge_items(_get_items(g)) for g in tags.get_items("PerFrameFunctionalGroupsSequence")]


def get_mosaic_tiles(tags: Tags, shape: tuple[int, int]) -> list[Tile]:
    """Return the tiles of a mosaic of `shape` pixels, or an empty list if their positions are unknown."""
    if positions := [item.get_numbers("ImagePositionPatient") for item in tags.get_items(vendors.UIH_TILES)]:
        column_count = math.ceil(math.sqrt(len(positions)))
        size = shape[0] // math.ceil(len(positions) / column_count), shape[1] // column_count
    else:
        count = tags.get_number(vendors.SIEMENS_TILE_COUNT)
        count = count or sum(vendors.get_csa_numbers(tags, "NumberOfImagesInMosaic"))
        if not 1 <= count <= min(shape):
            return []
        column_count = math.ceil(math.sqrt(count))
        size = shape[0] // column_count, shape[1] // column_count
        positions = _get_siemens_positions(tags, int(count), (shape[0] - size[0], shape[1] - size[1]))
    return [
        Tile((index // column_count * size[0], index % column_count * size[1]), size, position)
        for index, position in enumerate(positions)
    ]


def _get_items(groups: Tags) -> list[Tags]:
    """Return the items of a functional groups item that describe the frame, in rising precedence."""
    # Only the private tags of Philips' own group are used: the position among the rest is half a voxel off.
    items = [item.filter_tags(lambda tag: tag & 0x10000) for item in groups.get_items(vendors.PHILIPS_FRAME)]
    for keyword in _CONVERTED_SEQUENCES:
        items += [item.filter_tags(lambda tag: tag not in _IDENTIFIERS) for item in groups.get_items(keyword)]
    for keyword in _GROUP_SEQUENCES:
        for item in groups.get_items(keyword)[:1]:
            items += [item, *item.get_items("DiffusionGradientDirectionSequence")]
    return items


def _get_siemens_positions(tags: Tags, count: int, padding: tuple[int, int]) -> list[tuple[float, ...]]:
    """Return the slice positions. The tag has the corner of the whole mosaic, centred on slice 0."""
    keywords = "ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing", "SpacingBetweenSlices"
    corner, cosines, spacing, step = map(tags.get_numbers, keywords)
    normal = vendors.get_csa_numbers(tags, "SliceNormalVector")  # the only record of the slice order
    if [*map(len, (corner, cosines, spacing, step, normal))] != [3, 6, 2, 1, 3]:
        return []
    first = corner + np.multiply(padding, spacing) / 2 @ np.array([cosines[3:], cosines[:3]])
    return [tuple((first + np.multiply(normal, index * abs(step[0]))).tolist()) for index in range(count)]
