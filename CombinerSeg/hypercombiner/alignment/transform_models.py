"""Parameterised transforms for the optimiser. One unit of any parameter moves tissue by about 1 mm."""

from typing import Protocol, override

import numpy as np
from scipy.spatial.transform import Rotation

from hypercombiner.alignment.transform import Transform
from hypercombiner.data.volume import Array, Grid

KNOT_SPACING_MM = 18
STRAIN_WEIGHT = 0.002
BENDING_WEIGHT = 0.003
DISPLACEMENT_WEIGHT = 0.001


class TransformModel(Protocol):
    """A change to `initial`, evaluated at fixed `positions` (n, 3). Zero parameters change nothing."""

    parameter_count: int

    def __init__(self, initial: Transform, positions: Array) -> None: ...

    def to_transform(self, parameters: Array) -> Transform: ...

    def map_positions(self, parameters: Array) -> Array: ...

    def backpropagate_gradients(self, parameters: Array, gradients: Array) -> Array:
        """Convert gradients by each mapped position (n, 3) to the gradient by the parameters."""

    def compute_penalty(self, parameters: Array) -> tuple[float, Array]:
        """Return the regularisation penalty in nats, and its gradient."""


class AffineModel:
    parameter_count = 12

    def __init__(self, initial: Transform, positions: Array) -> None:
        self.initial_matrix, self.centre = initial.matrix, positions.mean(axis=0)
        self.radius = float(np.sqrt(positions.var(axis=0).mean()))
        self.homogeneous = np.vstack([positions.T, np.ones(len(positions))]).astype(np.float32)

    def to_transform(self, parameters: Array) -> Transform:
        return Transform(self._build_matrices(parameters[None])[0])

    def map_positions(self, parameters: Array) -> Array:
        return np.asarray(self.to_transform(parameters).matrix[:3].astype(np.float32) @ self.homogeneous).T

    def backpropagate_gradients(self, parameters: Array, gradients: Array) -> Array:
        # Forward differences: each row perturbs one parameter, and the last row none.
        matrices = self._build_matrices(parameters + 1e-5 * np.eye(len(parameters) + 1, len(parameters)))
        jacobian = (matrices[:-1] - matrices[-1])[:, :3] / 1e-5
        return np.asarray((jacobian * (self.homogeneous @ gradients).T).sum(axis=(1, 2)))

    def compute_penalty(self, parameters: Array) -> tuple[float, Array]:
        change = parameters[3:].reshape(3, 3)
        strain = (change + change.T) / 2
        return STRAIN_WEIGHT * float((strain**2).sum()), np.r_[0, 0, 0, 2 * STRAIN_WEIGHT * strain.ravel()]

    def _build_linear_parts(self, rows: Array) -> Array:
        return np.asarray(np.eye(3) + rows.reshape(-1, 3, 3) / self.radius)

    def _build_matrices(self, rows: Array) -> Array:
        """Return one 4 x 4 matrix for each row of parameters."""
        changes = np.tile(np.eye(4), (len(rows), 1, 1))
        changes[:, :3, :3] = self._build_linear_parts(rows[:, 3:])
        changes[:, :3, 3] = self.centre + rows[:, :3] - changes[:, :3, :3] @ self.centre
        return np.asarray(self.initial_matrix @ changes)


class RigidModel(AffineModel):
    parameter_count = 6

    @override
    def compute_penalty(self, parameters: Array) -> tuple[float, Array]:
        return 0, np.zeros(self.parameter_count)

    @override
    def _build_linear_parts(self, rows: Array) -> Array:
        return np.asarray(Rotation.from_rotvec(rows / self.radius).as_matrix())


class BSplineModel:
    """A cubic B-spline displacement field over the positions, which decays to zero beyond them."""

    def __init__(self, initial: Transform, positions: Array) -> None:
        low, high = positions.min(axis=0), positions.max(axis=0)
        shape = np.ceil((high - low) / KNOT_SPACING_MM).astype(int) + 2
        affine = np.diag([*[KNOT_SPACING_MM] * 3, 1.0])
        affine[:3, 3] = (low + high - (shape - 1) * KNOT_SPACING_MM) / 2
        self.matrix, self.knots = initial.matrix, Grid(tuple(shape.tolist()), affine)
        self.parameter_count = 3 * int(shape.prod())
        self.initial_positions = initial(positions).T.astype(np.float32)
        first, second, third = (
            _evaluate_basis(indices - np.arange(count)[:, None]).astype(np.float32)
            for indices, count in zip(self.knots.to_indices(positions).T, shape, strict=True)
        )
        # The basis is separable: two axes are multiplied out, and the first is summed over separately.
        self.axis_basis, self.plane_basis = first, (second[:, None] * third).reshape(-1, len(positions))

    def to_transform(self, parameters: Array) -> Transform:
        return Transform(self.matrix, self.knots, parameters.reshape(3, -1).T.round(3))

    def map_positions(self, parameters: Array) -> Array:
        rotated = (self.matrix[:3, :3] @ parameters.reshape(3, -1)).astype(np.float32)
        planes = rotated.reshape(-1, len(self.plane_basis)) @ self.plane_basis
        displacements = (planes.reshape(3, *self.axis_basis.shape) * self.axis_basis).sum(axis=1)
        return np.asarray(self.initial_positions + displacements).T

    def backpropagate_gradients(self, parameters: Array, gradients: Array) -> Array:
        rotated = (gradients.T[:, None] * self.axis_basis).reshape(-1, len(gradients)) @ self.plane_basis.T
        return np.asarray(self.matrix[:3, :3].T @ rotated.reshape(3, -1)).ravel()

    def compute_penalty(self, parameters: Array) -> tuple[float, Array]:
        field = parameters.reshape(3, *self.knots.shape)
        gradient = DISPLACEMENT_WEIGHT * field
        for axis in (1, 2, 3):
            gradient -= BENDING_WEIGHT * np.diff(np.diff(field, axis=axis), axis=axis, prepend=0, append=0)
        gradient /= field[0].size
        return float((field * gradient).sum()), 2 * gradient.ravel()


def _evaluate_basis(offsets: Array) -> Array:
    """Return the cubic B-spline at `offsets` from its knot, in units of the knot spacing."""
    distances = np.abs(offsets)
    return np.asarray(((2 - distances).clip(0) ** 3 - 4 * (1 - distances).clip(0) ** 3) / 6)
