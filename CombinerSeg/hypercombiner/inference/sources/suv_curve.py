"""Evidence from PSMA PET, as a fixed function of SUV."""

from dataclasses import replace
from typing import override

import numpy as np

from hypercombiner.data.case import Case
from hypercombiner.data.checks import check_coverage
from hypercombiner.data.region import Region
from hypercombiner.data.volume import Volume
from hypercombiner.inference.sources.base import Encoding, EvidenceSource
from hypercombiner.quantitative import bladder, pet


class SuvCurveSource(EvidenceSource):
    """Provides PET evidence when the lesion model has no PET branch."""

    name = "pet"
    required_images = ("pet",)

    @override
    def encode_case(self, case: Case, region: Region) -> Encoding:
        _, suv = encode_suv(case, region)
        evidence = pet.compute_suv_evidence(suv.features)
        return replace(suv, features=evidence, notes=(*suv.notes, pet.SUV_CURVE_NOTE))


def encode_suv(case: Case, region: Region) -> tuple[Volume, Encoding]:
    """Validate the PET. Return its crop around the gland, and an encoding with each region voxel's SUV."""
    image, zones = case.get_masked_image("pet"), region.zones
    cropped = image.crop(pet.get_pet_crop_box(image.grid, zones.grid)).to_canonical()
    suv = cropped.resample(zones.grid, outside=np.nan).array
    cropped = Volume(np.nan_to_num(cropped.array), cropped.grid)
    gland_suv, suv = suv[zones.array > 0], suv.ravel()[region.voxels]
    coverage_note = check_coverage("pet", 1 - np.isnan(gland_suv).mean())
    pet.check_suv_values(cropped)
    notes = (
        coverage_note,
        pet.get_zero_uptake_note(gland_suv),
        bladder.get_bladder_coverage_note(cropped.grid, zones),
    )
    urine_mask = bladder.segment_bladder_uptake(cropped, zones).ravel()[region.voxels]
    flags = {bladder.BLADDER_FLAG: urine_mask} if urine_mask.any() else {}
    return cropped, Encoding(np.nan_to_num(suv), np.flatnonzero(np.isnan(suv)), notes, flags)
