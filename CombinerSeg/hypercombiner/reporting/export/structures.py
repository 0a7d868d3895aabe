"""The exported structures and their codes, which come from pydicom's copy of DICOM PS3.16."""

from dataclasses import dataclass, field

import numpy as np
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

from hypercombiner.data.modalities import PERIPHERAL, TRANSITION, ZONES
from hypercombiner.data.volume import Array, Grid
from hypercombiner.inference.result import Result
from hypercombiner.postprocessing.lesions import Lesion
from hypercombiner.postprocessing.sectors import Sector
from hypercombiner.reporting.export.source import generate_uid

ZONE_CODES = {
    ZONES[PERIPHERAL]: codes.SCT.PeripheralZoneOfTheProstate,
    ZONES[TRANSITION]: codes.SCT.TransitionZoneOfTheProstate,
}
_LEVEL_NAMES = {"apex": "Apical", "mid": "Middle", "base": "Basal"}
_SECTOR_NAMES = {
    "PZa": "{side}Anterior{level}PeripheralZoneOfProstate",
    "PZpm": "{side}Posteromedial{level}PeripheralZoneOfProstate",
    "PZpl": "{side}Posterolateral{level}PeripheralZoneOfProstate",
    "TZa": "{side}Anterior{level}TransitionZoneOfProstate",
    "TZp": "{side}Posterior{level}TransitionZoneOfProstate",
    "AS": "{side}{level}AnteriorFibromuscularStromaOfProstate",
    "CZ": "CentralZoneOf{side}HalfProstate",
}
_ZONE_COLOURS = {PERIPHERAL: (80, 200, 120), TRANSITION: (90, 200, 250)}
_GLAND_COLOUR, _LESION_COLOUR = (255, 214, 10), (255, 69, 58)


@dataclass(frozen=True)
class Structure:
    name: str
    labels: tuple[int, ...]
    """The structure's values in the label map."""
    category: Code
    type_code: Code
    colour: tuple[int, int, int]
    site: Code = codes.SCT.Prostate
    description: str = ""
    uid: str = field(default_factory=generate_uid)
    """The tracking UID, which identifies the structure across exported objects."""


@dataclass(frozen=True, eq=False)
class StructureGroup:
    """Structures in segment order, and their label map on the source series' grid."""

    subject: str
    structures: list[Structure]
    labels: Array
    algorithm_type: str
    """SEMIAUTOMATIC if the user edited or supplied the structures, and otherwise AUTOMATIC."""

    def get_mask(self, structure: Structure) -> Array:
        return np.asarray(np.any([self.labels == label for label in structure.labels], axis=0))


def build_anatomy_group(result: Result, grid: Grid) -> StructureGroup:
    category = codes.SCT.AnatomicalStructure
    gland = Structure("Prostate", tuple(ZONES), category, codes.SCT.Prostate, _GLAND_COLOUR)
    zones = [
        Structure(f"{name.title()} zone", (label,), category, ZONE_CODES[name], _ZONE_COLOURS[label])
        for label, name in ZONES.items()
    ]
    algorithm = "AUTOMATIC" if "anatomy" in result.provenance.models else "SEMIAUTOMATIC"
    labels = result.region.zones.embed(grid).array
    return StructureGroup("gland and zones", [gland, *zones], labels, algorithm)


def build_lesion_group(result: Result, grid: Grid) -> StructureGroup:
    subject, algorithm = ("lesions, edited", "SEMIAUTOMATIC") if result.edited else ("lesions", "AUTOMATIC")
    labels = result.region.paint(result.labels).embed(grid).array
    return StructureGroup(subject, list(map(_build_lesion_structure, result.lesions)), labels, algorithm)


def get_sector_code(name: str) -> Code:
    """Return the code of a PI-RADS v2.1 sector, such as "left mid PZpl", from CID 6304."""
    sector = Sector(*name.split())
    keyword = _SECTOR_NAMES[sector.part].format(side=sector.side.title(), level=_LEVEL_NAMES[sector.level])
    code: Code = getattr(codes.CID6304, keyword)
    return code


def _build_lesion_structure(lesion: Lesion) -> Structure:
    return Structure(
        f"Lesion {lesion.label}",
        (lesion.label,),
        codes.SCT.MorphologicallyAbnormalStructure,
        codes.SCT.Lesion,
        _LESION_COLOUR,
        get_sector_code(lesion.sector),
        "; ".join([f"{lesion.sector}, {lesion.volume_ml:.2f} mL", *lesion.flags]),
    )
