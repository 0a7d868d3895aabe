"""One result's arrays, in a file that both processes map into memory."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from hypercombiner.errors import report_write_errors
from hypercombiner.inference.case_summary import CaseSummary
from hypercombiner.inference.result import Result
from hypercombiner.rules import ZonalRule


class SharedMaps:
    """Rows of labels, probability and each input's evidence, as float32 (row, region voxel).

    The server creates the file. The client deletes it once it is mapped.
    """

    def __init__(self, path: Path, summary: CaseSummary, *, create: bool = False) -> None:
        self.summary = summary
        shape = (2 + len(summary.inputs), len(summary.region.voxels))
        if create:  # Allocate it now: on a full disk, a write into a sparse mapped file kills the process.
            with report_write_errors(path.parents[1]):
                path.write_bytes(np.zeros(shape, np.float32).data)
        self.rows = np.memmap(path, np.float32, "r+" if create else "r", shape=shape)
        if not create:
            with suppress(OSError):  # Windows cannot delete a mapped file; it goes with its directory.
                path.unlink()

    def write_result(self, result: Result) -> None:
        for index, values in enumerate([result.labels, result.probability, *result.evidence.values()]):
            self.rows[index] = values

    def read_result(self, rule: ZonalRule, input_names: Sequence[str]) -> Result:
        labels, probability, *maps = np.array(self.rows[: 2 + len(input_names)])
        evidence = dict(zip(input_names, maps, strict=True))
        return self.summary.build_result(rule, evidence, probability, labels.astype(np.uint16))
