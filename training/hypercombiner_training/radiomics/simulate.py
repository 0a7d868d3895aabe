"""Simulate a PET/MRI cohort: `python -m hypercombiner_training.radiomics.simulate OUT [--cases N]`.

It exercises the PET and DCE code, and is no evidence of accuracy on patients. Each case has the phantom's two
lesions, a third that only PET shows, and a fourth that only DCE shows. High-grade lesions have more uptake.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy import ndimage

from hypercombiner.data.case import Case
from hypercombiner.data.phantom import GLAND_SUV, PET_BLUR_MM, TUMOUR_SUV, make_phantom
from hypercombiner.data.volume import Array, Volume
from hypercombiner.io.images import write_image
from hypercombiner.utils.tables import write_csv
from hypercombiner_training.data.subjects import SIMULATED_PREFIX
from hypercombiner_training.radiomics.labels import HIGH_GRADE

# (benign mean, tumour mean, noise deviation). The units are s, 1/min and mmol s/L.
DCE_VALUES = {"ttp": (150, 70, 15), "ktrans": (0.15, 0.5, 0.06), "iaugc60": (8, 20, 2.5)}
LESION_RADIUS_MM = 6
LOW_GRADE_UPTAKE = 0.5
CROP_MARGIN_MM = 12


def simulate_case(seed: int, grade: int) -> tuple[Case, Volume]:
    """Return a case, with its zones and clinical values, and its lesion mask."""
    rng, phantom = np.random.default_rng(seed), make_phantom(seed)
    box = phantom.zones.get_bounding_box(CROP_MARGIN_MM)
    zones, lesions = phantom.zones.crop(box), phantom.lesions.crop(box).array
    dce_only = _sample_lesion(zones, lesions, rng)
    pet_only = _sample_lesion(zones, lesions | dce_only, rng)

    images = {"t2w": phantom.case.images["t2w"].crop(box), "adc": phantom.case.images["adc"]}
    excess_suv = pet_only * float(TUMOUR_SUV - GLAND_SUV)
    focus = ndimage.gaussian_filter(excess_suv, PET_BLUR_MM / zones.grid.spacing)
    suv = phantom.pet.array + Volume(focus, zones.grid).resample(phantom.pet.grid).array
    uptake = rng.uniform(0.85, 1.15) * (1 if grade >= HIGH_GRADE else LOW_GRADE_UPTAKE)
    images["pet"] = Volume(np.minimum(suv, GLAND_SUV + (suv - GLAND_SUV).clip(0) * uptake), phantom.pet.grid)
    fraction = Volume(lesions | dce_only, zones.grid).resample(zones.grid.with_spacing((3, 1.5, 1.5)))
    for name, (benign, tumour, noise) in DCE_VALUES.items():
        array = rng.normal(benign + (tumour - benign) * fraction.array, noise).clip(0)
        images[name] = Volume(array.astype(np.float32), fraction.grid)

    ranges = {"age": (50, 80), "psa": (4, 30), "uptake_minutes": (50, 90), "activity_mbq": (100, 250)}
    values = {name: float(rng.integers(*bounds)) for name, bounds in ranges.items()}
    case = replace(phantom.case, images=images, zones=zones, values=values)
    return case, Volume(lesions | dce_only | pet_only, zones.grid)


def write_simulated_cohort(output_directory: Path, case_count: int) -> Path:
    """Write one directory per case, and return the path of the manifest. Low and high grades alternate."""
    rows = []
    for seed in range(case_count):
        name, grade = f"{SIMULATED_PREFIX}-{seed:03}", (2, 4)[seed % 2]
        case, lesion = simulate_case(seed, grade)
        assert case.zones is not None
        volumes = {**case.images, "zones": case.zones, "lesion": lesion}
        (output_directory / name).mkdir(parents=True, exist_ok=True)
        for kind, volume in volumes.items():
            write_image(volume, output_directory / name / f"{kind}.nii.gz")
        paths = {kind: f"{name}/{kind}.nii.gz" for kind in volumes}
        rows.append({"case": name, **paths, **case.values, "grade": grade})
    write_csv(output_directory / "manifest.csv", rows)
    return output_directory / "manifest.csv"


def _sample_lesion(zones: Volume, other_lesions: Array, rng: np.random.Generator) -> Array:
    """Return the mask of a sphere at a random position in the gland, away from `other_lesions`."""
    spacing, gland = zones.grid.spacing, zones.array > 0
    is_distant = ndimage.distance_transform_edt(~other_lesions, spacing) > 2 * LESION_RADIUS_MM
    centre = rng.choice(np.argwhere(is_distant & ndimage.binary_erosion(gland)))
    offsets = (np.moveaxis(np.indices(gland.shape), 0, -1) - centre) * spacing
    return np.asarray(gland & (np.linalg.norm(offsets, axis=-1) < LESION_RADIUS_MM))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Write a simulated PET/MRI cohort and its manifest.")
    parser.add_argument("out", type=Path, help="the output directory")
    parser.add_argument("--cases", type=int, default=20, help="the number of cases (default: 20)")
    arguments = parser.parse_args()
    print(write_simulated_cohort(arguments.out, arguments.cases))
