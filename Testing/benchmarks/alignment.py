"""Correct known displacements of real ADC maps, with the engine and with SimpleITK: `alignment.py COHORT`.

A real study has an offset of its own and no ground truth. So the error of each method is the mean distance
over the gland from its own registration of the undisplaced image, which measures repeatability and not
accuracy. If our fit of the undisplaced image is rejected, that reference is the identity, and the study's own
offset counts as error. So our rigid results are also compared with that fit, whether or not it was accepted.
"""

import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import SimpleITK as sitk

sys.path.insert(0, str(Path(__file__).parents[1]))
from hypercombiner.alignment import case_alignment
from hypercombiner.alignment.registration import MARGIN_MM, register
from hypercombiner.alignment.transform import Transform
from hypercombiner.data.case import Case
from hypercombiner.inference.anatomy import segment_zones
from hypercombiner.io.cases import CaseFiles, load_case
from hypercombiner.models.network_models import load_models
from support import misalignment

TEST_STUDIES = ("0000", "0004", "0005")


def register_with_simpleitk(t2w, moving, zones):
    """Register rigidly by Mattes mutual information, on three levels, in the same box around the gland."""
    fixed = t2w.crop(t2w.grid.get_box_around(zones.grid.crop(zones.get_bounding_box()).corners, MARGIN_MM))
    method = sitk.ImageRegistrationMethod()
    method.SetMetricAsMattesMutualInformation(32)
    method.SetMetricSamplingStrategy(method.RANDOM)
    method.SetMetricSamplingPercentagePerLevel([0.5, 0.15, 0.04], 1)
    method.SetInterpolator(sitk.sitkLinear)
    method.SetOptimizerAsRegularStepGradientDescent(2, 0.01, 100)
    method.SetOptimizerScalesFromPhysicalShift()
    method.SetShrinkFactorsPerLevel([4, 2, 1])
    method.SetSmoothingSigmasPerLevel([2, 1, 0.5])
    method.SetInitialTransform(sitk.Euler3DTransform(fixed.grid.centre.tolist()))
    transform = method.Execute(*(sitk.Cast(image.to_sitk(), sitk.sitkFloat32) for image in (fixed, moving)))
    return lambda positions: np.array([transform.TransformPoint(point) for point in positions.tolist()])


def make_registration_function(method):
    return lambda t2w, moving, zones: register(t2w, moving, zones, method).transform


def make_small_displacement(rng, centre):
    """Return a displacement of the size at which a registration is most often rejected."""
    return misalignment.make_rigid_displacement(
        rng, centre, distance_mm=rng.uniform(1, 4), degrees=rng.uniform(0, 2)
    )


RIGID = make_registration_function("rigid")
EXPERIMENTS = {  # The image, the displacement, the registration, and the repeats per study.
    "10 mm and 5 degrees, rigid": ("adc", misalignment.make_rigid_displacement, RIGID, 3),
    "10 mm and 5 degrees, SimpleITK": (
        "adc",
        misalignment.make_rigid_displacement,
        register_with_simpleitk,
        3,
    ),
    "1 to 4 mm and up to 2 degrees, rigid": ("adc", make_small_displacement, RIGID, 2),
    "10 mm and 5 degrees, DWI alone": ("dwi", misalignment.make_rigid_displacement, RIGID, 1),
    "8% strain, affine": (
        "adc",
        misalignment.make_affine_displacement,
        make_registration_function("affine"),
        1,
    ),
    "5 mm bulge, deformable": (
        "adc",
        misalignment.make_local_displacement,
        make_registration_function("deformable"),
        1,
    ),
}


def main(cohort):
    anatomy, errors_by_title = load_models(device="cpu").anatomy, defaultdict(list)
    for study in sorted({path.parent for path in cohort.glob("*/series-*")}):
        case, number = load_case(CaseFiles(study)), study.name[-4:]
        t2w, split = case.images["t2w"], "test" if number in TEST_STUDIES else "tuning"
        zones = segment_zones(t2w.to_canonical(), anatomy)
        gland = misalignment.sample_gland_positions(zones)
        record, _ = case_alignment.align_case(case, zones)
        print(f"{number}: {record['words'][0]}", flush=True)
        for title, (name, make_displacement, method, count) in EXPERIMENTS.items():
            image, rng = case.images[name], np.random.default_rng([int(number), 7])
            references = {title: method(t2w, image, zones)}
            if method is RIGID:
                references[f"{title} (against the fit, accepted or not)"] = register(t2w, image, zones).rigid
            for to_source in (make_displacement(rng, gland.mean(axis=0)) for _ in range(count)):
                transform = method(t2w, misalignment.displace_volume(image, to_source), zones)
                for reference_title, reference in references.items():
                    error = np.linalg.norm(to_source(transform(gland)) - reference(gland), axis=1).mean()
                    errors_by_title[reference_title, split].append(error)

        ct, truth = misalignment.change_reference_frame(misalignment.simulate_ct(t2w, zones, length_mm=900))
        record, _ = case_alignment.align_case(Case({"t2w": t2w, "pet": ct}, ct=ct), zones)
        transform = (
            Transform.from_json(record["moved"]["pet"]["transform"]) if record["moved"] else Transform()
        )
        error = np.linalg.norm(transform(gland) - Transform(truth)(gland), axis=1).mean()
        errors_by_title["simulated CT of the trunk", split].append(error)

    for (title, split), split_errors in sorted(errors_by_title.items()):
        errors = np.array(split_errors)
        print(
            f"{title}, {split} studies: {(errors <= 1).sum()} of {len(errors)} within 1 mm; median "
            f"{np.median(errors):.2f} mm, worst {errors.max():.2f} mm"
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
