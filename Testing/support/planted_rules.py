"""Simulated cohorts whose ground truth follows a known rule. Foci appear on every combination of inputs."""

import numpy as np
from scipy import ndimage

from hypercombiner.data.modalities import MRI, PERIPHERAL, TRANSITION
from hypercombiner.data.phantom import TUMOUR, make_phantom
from hypercombiner.data.region import Region
from hypercombiner.data.volume import Volume
from hypercombiner.evaluation.analysis import CohortAnalysis
from hypercombiner.evaluation.case import EvaluationCase
from hypercombiner.evaluation.config import RankingConfig
from hypercombiner.evaluation.ground_truth import GroundTruth
from hypercombiner.evaluation.metrics import RuleOutcome
from hypercombiner.evaluation.plan import THRESHOLDS
from hypercombiner.io.images import write_image
from hypercombiner.rules import enumerate_conditions
from support.fake_source import create_encoded_case
from support.geometry import make_axial_volume

FOCUS_CENTRES = [(-16, 9, 0), (16, 9, 0), (-8, -9, 6), (8, -9, -6)]  # LPS mm; two in each zone.


def simulate_case(rule, rng, *, error_rate=0.1, inputs=MRI):
    """Simulate evidence in which each focus is a true lesion if `rule` says so, except at `error_rate`."""
    patterns = enumerate_conditions(len(inputs))[1:]
    zones = np.full((1, 12, 6 * len(patterns)), PERIPHERAL, np.uint8)
    zones[:, :6] = TRANSITION
    zones = make_axial_volume(zones, (3, 2, 2))
    maps, mask = rng.uniform(0, 0.15, (len(inputs), *zones.grid.shape)), np.zeros(zones.grid.shape, bool)
    for zone, top in ((TRANSITION, 1), (PERIPHERAL, 7)):
        for slot, pattern in enumerate(rng.permutation(patterns)):
            if rng.random() < 0.7:
                focus = np.s_[:, top : top + rng.integers(2, 5), 6 * slot + 1 : 6 * slot + rng.integers(3, 6)]
                for values in (maps[index][focus] for index in np.flatnonzero(pattern)):
                    values[:] = rng.uniform(0.75, 1, values.shape)
                is_lesion = rule.by_zone[zone].corners(inputs)[int("".join(map(str, pattern)), 2)] > 0.5
                mask[focus] = is_lesion != (rng.random() < error_rate)
    region = Region.from_zones(zones, 0)
    evidence = {name: Volume(values, zones.grid) for name, values in zip(inputs, maps, strict=True)}
    truth = GroundTruth.from_mask(region, Volume(mask, zones.grid), 0.02)
    return EvaluationCase(create_encoded_case(region, evidence), truth)


def concatenate_matches(matches_by_case):
    for index, matches in enumerate(matches_by_case):
        matches["case"] = index
    return np.concatenate(matches_by_case)


def build_match_table(plan, cases):
    """Return the matches of each candidate, in memory."""
    rules = [candidate.rule for candidate in plan.candidates]
    by_case = [case.match_rules(rules, plan.thresholds) for case in cases]
    return list(map(concatenate_matches, zip(*by_case, strict=True)))


def analyze_cohort(plan, match_table, case_count, **ranking):
    is_scored = np.ones((case_count, len(match_table)), bool)
    return CohortAnalysis(plan, RankingConfig(**ranking), match_table, np.arange(case_count), is_scored)


def evaluate_rule(rule, cases, patients=None):
    """Return the outcome of one rule. By default each case belongs to a different patient."""
    thresholds = sorted({*THRESHOLDS, rule.threshold})
    results = [case.match_and_measure([rule], thresholds) for case in cases]
    return RuleOutcome(
        concatenate_matches([matches for (matches,), _ in results]),
        np.full(len(cases), thresholds.index(rule.threshold)),
        np.unique(patients or range(len(cases)), return_inverse=True)[1],
        np.concatenate([distances for _, distances in results]),
    )


def write_planted_cohort(directory, is_lesion, case_count, seed=0):
    """Write phantom images. `is_lesion(t2w, dwi, adc)` labels a focus by the images that show it."""
    phantom, rng = make_phantom(), np.random.default_rng(seed)
    grid = phantom.zones.grid.crop(phantom.zones.get_bounding_box(16)).with_spacing((3, 1, 1))
    zones = phantom.zones.resample_labels(grid)
    positions = grid.to_positions(np.moveaxis(np.indices(grid.shape), 0, -1))
    phantom_lesions = ndimage.binary_dilation(phantom.lesions.resample_labels(grid).array, np.ones((3, 7, 7)))
    healthy = {}
    for name, image in phantom.case.images.items():
        values = image.resample(grid).array
        healthy[name] = np.where(phantom_lesions, values[..., ::-1], values)  # Mirror the healthy side.
    for case_index in range(case_count):
        images = {name: values * rng.normal(1, 0.02, grid.shape) for name, values in healthy.items()}
        mask = np.zeros(grid.shape, bool)
        for centre, pattern in zip(FOCUS_CENTRES, rng.permutation(enumerate_conditions(3)[1:]), strict=False):
            distance = np.linalg.norm(positions - centre - rng.normal(0, 0.7, 3), axis=-1)
            focus = (distance < rng.uniform(5.5, 7)) & (zones.array > 0)
            weight = ndimage.gaussian_filter(focus.astype(float), (0.2, 0.7, 0.7))
            for index in np.flatnonzero(pattern):
                image = images[MRI[index]]
                image += weight * (TUMOUR[index] * rng.normal(1, 0.04, grid.shape) - image)
            mask |= focus & bool(is_lesion(*pattern))
        (case_directory := directory / f"case-{case_index:03}").mkdir(parents=True)
        for name, array in {**images, "zones": zones.array, "lesion": mask}.items():
            volume = Volume(array.astype(np.float32 if name in MRI else np.uint8), grid)
            write_image(volume, case_directory / f"{name}.nii.gz")
    return directory
