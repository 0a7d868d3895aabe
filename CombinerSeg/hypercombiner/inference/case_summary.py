"""The rule-independent part of a result, and its JSON form, which scenes store."""

import base64
import math
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from hypercombiner.alignment import NO_REGISTRATION
from hypercombiner.data.region import Region
from hypercombiner.data.volume import Array, Grid, Volume
from hypercombiner.inference.result import Provenance, Result
from hypercombiner.rules import ZonalRule, deserialize_rule, serialize_rule

type Json = dict[str, Any]


@dataclass(frozen=True, eq=False)
class CaseSummary:
    """What a front end needs, besides each rule's maps, to show results without the models."""

    grid: Grid
    """The case's canonical grid, of which the region's grid is a crop."""
    region: Region
    provenance: Provenance
    flags: Mapping[str, Array]
    inputs: tuple[str, ...]
    """The inputs that a rule can use."""
    threshold: float
    """The lesion model's default threshold."""
    high_grade: Array | None = None
    suggested_options: tuple[str, ...] = ()
    """The parameters that would make an unusable input usable, such as "trust_kinds" or "register"."""
    default_rule: ZonalRule | None = None
    """The lesion model's default rule for `inputs`, if it has one."""
    case_score: float | None = None
    registration: str = NO_REGISTRATION
    """The registration method in effect: the user's choice, or else the lesion model's."""

    def build_result(
        self, rule: ZonalRule, maps: Mapping[str, Array], probability: Array, labels: Array
    ) -> Result:
        """Combine this summary with the evidence `maps`, `probability` and `labels` that `rule` gave."""
        return Result(
            self.region,
            rule,
            maps,
            probability,
            labels,
            self.provenance,
            self.flags,
            self.high_grade,
            case_score=self.case_score,
        )

    def to_json(self) -> Json:
        return {
            "grid": grid_to_json(self.grid),
            "region": grid_to_json(self.region.zones.grid),
            "zones": pack_array(self.region.zones.array, np.uint8),
            "memberships": pack_array(self.region.paint(self.region.memberships).array, np.uint8),
            "provenance": asdict(self.provenance),
            "flags": {text: pack_array(mask, bool) for text, mask in self.flags.items()},
            "inputs": self.inputs,
            "threshold": self.threshold,
            "high_grade": None if self.high_grade is None else pack_array(self.high_grade, np.float32),
            "suggested_options": self.suggested_options,
            "default_rule": self.default_rule and serialize_rule(self.default_rule),
            "case_score": self.case_score,
            "registration": self.registration,
        }

    @classmethod
    def from_json(cls, fields: Json) -> Self:
        grid, provenance = grid_from_json(fields["region"]), fields["provenance"]
        zones = Volume(unpack_array(fields["zones"], np.uint8, grid.shape), grid)
        region = Region.from_memberships(zones, unpack_array(fields["memberships"], np.uint8, grid.shape))
        return cls(
            grid_from_json(fields["grid"]),
            region,
            Provenance(**provenance | {"notes": tuple(provenance["notes"])}),
            {text: unpack_array(mask, bool, region.voxels.shape) for text, mask in fields["flags"].items()},
            tuple(fields["inputs"]),
            fields["threshold"],
            fields["high_grade"] and unpack_array(fields["high_grade"], np.float32, region.voxels.shape),
            tuple(fields.get("suggested_options", ())),
            deserialize_rule(rule) if (rule := fields.get("default_rule")) else None,
            None if (score := fields.get("case_score")) is None else float(score),
            str(fields.get("registration", NO_REGISTRATION)),
        )


def grid_to_json(grid: Grid) -> Json:
    return {"shape": [int(size) for size in grid.shape], "affine": grid.affine.tolist()}


def grid_from_json(fields: Json) -> Grid:
    return Grid(tuple(fields["shape"]), np.array(fields["affine"], float).reshape(4, 4))


def pack_array(array: Array, dtype: DTypeLike) -> str:
    """Encode an array as compressed base64 text, which is short for labels and masks."""
    return base64.b64encode(zlib.compress(array.astype(dtype, copy=False).tobytes(), 1)).decode()


def unpack_array(text: str, dtype: DTypeLike, shape: tuple[int, ...]) -> Array:
    """Decode the output of `pack_array`, decompressing no more bytes than `shape` needs."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return np.frombuffer(zlib.decompressobj().decompress(base64.b64decode(text), size), dtype).reshape(shape)
