"""Errors in the input nodes."""

from typing import Literal

from hypercombiner.errors import InputError


class NodeError(InputError):
    """A node cannot be used in its role. `sources` names the node."""

    problem: Literal[
        "empty", "components", "geometry", "node_type", "modality", "no_dicom", "segment_names",
        "multiple_frames", "stacked_frames", "b_values", "units", "frame_of_reference", "transforms",
    ]  # fmt: skip


class MixedCaseError(InputError):
    """The inputs belong to different patients or MRI studies."""

    level: Literal["patient", "study"]
