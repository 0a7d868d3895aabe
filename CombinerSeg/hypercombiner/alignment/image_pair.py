"""Sample two images in and around a mask, to fit a transform to them and to validate it."""

import numpy as np
from scipy import ndimage
from scipy.optimize import minimize

from hypercombiner.alignment import similarity
from hypercombiner.alignment.transform import Transform
from hypercombiner.alignment.transform_models import TransformModel
from hypercombiner.data.volume import Array, Volume

SAMPLE_COUNT = 20_000
MIN_SAMPLE_COUNT = SAMPLE_COUNT // 5
MASK_SPACING_MM = 3
MIN_SPACING_MM = 1.5
BLUR_SIGMA_MM = 0.8
CAPTURE_RANGE_MM = 12


class FixedSamples:
    """The fixed image's values and gradients at random positions within `margin_mm` of a mask."""

    def __init__(self, fixed: Volume, mask: Volume, margin_mm: float) -> None:
        mask = mask.crop(mask.get_bounding_box()).to_canonical()
        grid = mask.grid.with_spacing(MASK_SPACING_MM).with_padding(margin_mm)
        inside = Volume(mask.array > 0, mask.grid).resample(grid).array
        inside = inside >= inside.max() / 2
        self.mask_positions = grid.to_positions(np.argwhere(inside))
        dilated = ndimage.distance_transform_edt(~inside, MASK_SPACING_MM) <= margin_mm
        # Jitter the samples: interpolation blurs least at voxel centres, which would attract the fit.
        voxels = np.argwhere(dilated)[np.linspace(0, dilated.sum() - 1, SAMPLE_COUNT).astype(int)]
        positions = grid.to_positions(voxels + np.random.default_rng(0).uniform(-0.5, 0.5, voxels.shape))
        cropped = _crop_and_smooth(fixed, positions, MASK_SPACING_MM)
        self.image = Volume(np.where(dilated, cropped.resample(grid, outside=np.nan).array, np.nan), grid)
        sampler = similarity.TrilinearSampler(cropped, positions)
        self.positions = positions[sampler.has_data(positions)]
        self.values, self.gradients = sampler(self.positions)

    def measure_distances(self, first: Transform, second: Transform) -> Array:
        """Return the distance in mm between two transforms at each position of the mask."""
        return np.asarray(np.linalg.norm(first(self.mask_positions) - second(self.mask_positions), axis=1))


class ImagePair:
    """The fixed samples, and the moving image within `CAPTURE_RANGE_MM` of where `initial` maps them."""

    def __init__(self, fixed: FixedSamples, moving: Volume, initial: Transform) -> None:
        self.fixed, positions = fixed, initial(fixed.positions)
        cropped = _crop_and_smooth(moving, positions, CAPTURE_RANGE_MM)
        self.moving = similarity.TrilinearSampler(cropped, positions)

    def fit(self, model_type: type[TransformModel], initial: Transform) -> Transform:
        """Maximise mutual information less the model's penalty. With too little overlap, return `initial`."""
        overlap = self._find_overlap(initial)
        if overlap.sum() < MIN_SAMPLE_COUNT:
            return initial
        model, fixed_values = model_type(initial, self.fixed.positions[overlap]), self.fixed.values[overlap]

        def compute_loss(parameters: Array) -> tuple[float, Array]:
            values, image_gradients = self.moving(model.map_positions(parameters))
            information, derivatives = similarity.compute_mutual_information(fixed_values, values)
            penalty, penalty_gradient = model.compute_penalty(parameters)
            gradient = model.backpropagate_gradients(parameters, image_gradients * derivatives[:, None])
            return penalty - information, penalty_gradient - gradient

        start, options = np.zeros(model.parameter_count), {"maxfun": 80, "ftol": 1e-6}
        optimum = minimize(compute_loss, start, jac=True, method="L-BFGS-B", options=options)
        return model.to_transform(optimum.x)

    def measure_agreement(self, *transforms: Transform) -> list[float]:
        """Return each transform's edge agreement on their common overlap, or 0 if that is too small."""
        overlap = np.all([self._find_overlap(transform) for transform in transforms], axis=0)
        if overlap.sum() < MIN_SAMPLE_COUNT:
            return [0.0] * len(transforms)
        positions, gradients = self.fixed.positions[overlap], self.fixed.gradients[overlap]
        rotated = (self.moving(transform(positions))[1] @ transform.rotation for transform in transforms)
        return [similarity.compute_edge_agreement(gradients, moving) for moving in rotated]

    def _find_overlap(self, transform: Transform) -> Array:
        return self.moving.has_data(transform(self.fixed.positions))


def _crop_and_smooth(image: Volume, positions: Array, margin_mm: float) -> Volume:
    """Return the canonical crop around `positions`, at `MIN_SPACING_MM` or coarser. NaN stays NaN."""
    box = image.grid.get_box_around(positions, margin_mm)
    nonempty_box = tuple(slice(axis.start, max(axis.stop, axis.start + 1)) for axis in box)
    grid = image.grid.crop(nonempty_box).to_canonical()
    grid = grid.with_spacing(np.maximum(grid.spacing, MIN_SPACING_MM))
    values = image.resample(grid, outside=np.nan).array
    has_data = ~np.isnan(values)
    total, weight = (
        ndimage.gaussian_filter(layer, BLUR_SIGMA_MM / grid.spacing, output=np.float32)
        for layer in (np.nan_to_num(values), has_data)
    )
    return Volume(total / np.where(has_data, weight, np.float32(np.nan)), grid)
