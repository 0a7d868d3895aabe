"""Register one volume to another by mutual information, and accept only fits that improve edge agreement."""

from dataclasses import dataclass, field

import numpy as np
from threadpoolctl import threadpool_limits

from hypercombiner.alignment import METHODS
from hypercombiner.alignment.image_pair import FixedSamples, ImagePair
from hypercombiner.alignment.transform import Transform
from hypercombiner.alignment.transform_models import AffineModel, BSplineModel, RigidModel, TransformModel
from hypercombiner.alignment.translation_search import TranslationSearch
from hypercombiner.data.volume import Array, Volume

NONRIGID_MODELS: dict[str, type[TransformModel]] = {"affine": AffineModel, "deformable": BSplineModel}
MARGIN_MM = 15
LOCAL_SEARCH = TranslationSearch()

MIN_AGREEMENT = 0.25
MAX_ROTATION_DEGREES = 20
STRETCH_LIMITS = (0.7, 1.4)
MIN_CHANGE_MM = 0.3
MAX_UNCONFIRMED_OFFSET_MM = 2  # A larger offset is reported only if correcting it improves agreement.
DISTINCT_FIT_MM = 6
MIN_AGREEMENT_RATIO = 1.15  # Of the best fit to any distinct one.
MIN_SCORE_RATIO = 0.8  # Translations that score below this fraction of an acceptable one are not fitted.

NO_MATCH = "no unique position matches the images"
REDUCED_AGREEMENT = "it did not improve edge agreement"
EXCESSIVE_DISTORTION = "it distorted the image too much"
NEGLIGIBLE_CHANGE = "its effect was negligible"


@dataclass(frozen=True, eq=False)
class Registration:
    transform: Transform = field(default_factory=Transform)
    """The identity if no method was accepted."""
    method: str | None = None
    """The last method that was accepted."""
    rejected: dict[str, str] = field(default_factory=dict)
    """The reason for each method that was not."""
    offsets: Array | None = None
    """The rigid fit's displacement in LPS mm at each position of the mask, as (position, 3)."""
    rigid: Transform = field(default_factory=Transform)
    """The fit that gave `offsets`, whether or not it was accepted."""
    is_matched: bool = False
    """Whether the images match at some position, even if no fit improves on where they are."""

    @property
    def offset_mm(self) -> float:
        """The mean length of `offsets`, or 0 if they were not measured."""
        return 0 if self.offsets is None else float(np.linalg.norm(self.offsets, axis=1).mean())


def register(
    fixed: Volume,
    moving: Volume,
    mask: Volume,
    method: str = "rigid",
    *,
    margin_mm: float = MARGIN_MM,
    search: TranslationSearch = LOCAL_SEARCH,
) -> Registration:
    """Register two images of any contrast and grid, within `margin_mm` of a mask in the fixed image's space.

    NaN is missing data. `transform.move(moving, fixed.grid)` gives the registered image. The methods up to
    `method` are fitted in turn, and each is accepted only if it improves a measure that it did not optimise.
    """
    # The matrix products are so small that more threads only wait for each other.
    with threadpool_limits(1, "blas"):
        samples, moving = FixedSamples(_clip_extremes(fixed), mask, margin_mm), _clip_extremes(moving)
        match = _find_rigid_match(samples, moving, search)
        return _refine_match(*match, moving, method) if match else Registration(rejected={"rigid": NO_MATCH})


def _clip_extremes(image: Volume) -> Volume:
    """Prevent overflow. An extreme value must not fail a case, since the rule may ignore its image."""
    can_overflow = image.array.dtype.kind == "f" and image.array.itemsize > 2
    return Volume(image.array.clip(-1e30, 1e30), image.grid) if can_overflow else image


def _find_rigid_match(
    samples: FixedSamples, moving: Volume, search: TranslationSearch
) -> tuple[float, Transform, ImagePair] | None:
    """Return the best rigid fit and its agreement, unless it is poor or a distinct fit is about as good."""
    fits, min_score = [], 0.0
    for translation, score in search(samples.image, moving) if len(samples.positions) else []:
        if score < min_score:
            break
        pair = ImagePair(samples, moving, initial := Transform.from_translation(translation))
        # The second fit includes the samples that the first brought into the overlap.
        rigid = pair.fit(RigidModel, pair.fit(RigidModel, initial))
        (agreement,) = pair.measure_agreement(rigid)
        if agreement >= MIN_AGREEMENT and rigid.rotation_degrees <= MAX_ROTATION_DEGREES:
            fits.append((agreement, rigid, pair))
            min_score = max(min_score, MIN_SCORE_RATIO * score)
    if not fits:
        return None
    best = max(fits, key=lambda fit: fit[0])
    others = [fit[0] for fit in fits if samples.measure_distances(fit[1], best[1]).mean() > DISTINCT_FIT_MM]
    return best if best[0] > MIN_AGREEMENT_RATIO * max(others, default=0) else None


def _refine_match(
    after: float, rigid: Transform, pair: ImagePair, moving: Volume, method: str
) -> Registration:
    """Validate the rigid fit, whose agreement is `after`, and then fit and validate each further method."""
    samples, accepted = pair.fixed, Transform()
    (before,) = ImagePair(samples, moving, accepted).measure_agreement(accepted)
    if after <= before and samples.measure_distances(rigid, accepted).mean() > MAX_UNCONFIRMED_OFFSET_MM:
        return Registration(rejected={"rigid": REDUCED_AGREEMENT}, is_matched=True)

    accepted_method, rejected = None, {}
    for name in METHODS[: METHODS.index(method) + 1]:
        candidate = rigid if name == "rigid" else pair.fit(NONRIGID_MODELS[name], accepted)
        old, new = (before, after) if name == "rigid" else pair.measure_agreement(accepted, candidate)
        stretches = np.ones(1) if candidate.is_rigid else candidate.compute_stretches(samples.mask_positions)
        if samples.measure_distances(candidate, accepted).max() < MIN_CHANGE_MM:
            rejected[name] = NEGLIGIBLE_CHANGE
        elif not STRETCH_LIMITS[0] < stretches.min() <= stretches.max() < STRETCH_LIMITS[1]:
            rejected[name] = EXCESSIVE_DISTORTION
        elif new <= old:
            rejected[name] = REDUCED_AGREEMENT
        else:
            accepted, accepted_method = candidate, name
    offsets = rigid(samples.mask_positions) - samples.mask_positions
    return Registration(accepted, accepted_method, rejected, offsets, rigid, is_matched=True)
