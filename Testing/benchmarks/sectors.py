"""Compare our sectors with the zones of the PROSTATEx findings: `sectors.py DATA`."""

import sys
from collections import Counter
from pathlib import Path

import numpy as np

from hypercombiner.data.region import Region
from hypercombiner.io.images import read_stored
from hypercombiner.postprocessing.sectors import SectorMap


def main(data_directory):
    findings, counts = np.load(data_directory / "finding-patches.npz"), Counter()
    for path in sorted((data_directory / "t2-crops").rglob("*zones*")):
        zones = read_stored(path).to_canonical()
        region, sector_map = Region.from_zones(zones, 4), SectorMap(zones)
        for patient, zone, position in zip(
            *(findings[key] for key in ("proxid", "zone", "pos")), strict=True
        ):
            if patient in str(path) and (voxel := region.find_voxel(position)):
                (sector,) = sector_map.compute_fractions(position[None], voxel[0])
                counts[str(zone), sector.part[:2]] += 1
    print("Zone of the finding, zone of the sector, count")
    for (finding_zone, sector_zone), count in sorted(counts.items()):
        print(f"  {finding_zone} {sector_zone} {count}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
