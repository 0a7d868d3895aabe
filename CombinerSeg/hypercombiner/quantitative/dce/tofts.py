"""The standard Tofts model, fitted by least squares to many curves at once.

A curve is Ktrans times a template that depends only on kep = Ktrans / Ve and on the bolus delay. Templates
are tabulated once, in a basis of their 16 or so principal components. One matrix product finds each curve's
best template on a coarse grid, and Gauss-Newton steps then refine it on the full table.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from hypercombiner.data.volume import Array

HAEMATOCRIT = 0.42
STANDARD_DOSE = 0.1  # mmol/kg
KEP_VALUES = np.geomspace(0.01, 15, 385)  # 1/min, 1.9% apart
DELAY_STEP = 0.5
DELAYS = np.arange(-20, 16 + DELAY_STEP, DELAY_STEP)  # from the arrival to time zero of the input function
TABLE_SHAPE = len(KEP_VALUES), len(DELAYS)
COARSE_STRIDE = (16, 4)  # in table rows and columns
ITERATION_COUNT = 4
DISCARDED_ENERGY = 1e-6  # the fraction that the basis omits


def compute_parker_aif(times: Array) -> Array:
    """Return the population input function of Parker et al. (2006) for the standard dose, in mM of plasma."""
    minutes = np.maximum(times, 0) / 60
    bolus_passes = sum(
        area / (width * np.sqrt(2 * np.pi)) * np.exp(-0.5 * ((minutes - centre) / width) ** 2)
        for area, centre, width in ((0.809, 0.17046, 0.0563), (0.330, 0.365, 0.132))
    )
    washout = 1.050 * np.exp(-0.1685 * minutes) / (1 + np.exp(-38.078 * (minutes - 0.483)))
    return np.where(times < 0, 0, (bolus_passes + washout) / (1 - HAEMATOCRIT))


@dataclass(frozen=True, eq=False)
class ToftsModel:
    """The template table for one set of sample times. A cell is a flat index into `TABLE_SHAPE`."""

    basis: Array
    """(time, component), orthonormal."""
    template_norms: Array
    """(cell,)."""
    solvers: Array
    """(cell, 3, component). The product with a curve gives the amplitude of the unit template, and that
    amplitude times the Gauss-Newton steps in kep and in delay."""
    coarse_cells: Array

    @classmethod
    def from_times(cls, times: Array, arrival: float, dose: float = STANDARD_DOSE) -> Self:
        """Build the table for `dose` in mmol/kg. `arrival`, the onset of enhancement, may be approximate."""
        templates = _compute_templates(times - arrival - DELAYS[:, None]) * np.float32(dose / STANDARD_DOSE)
        basis = _compute_principal_components(templates[::8].reshape(-1, len(times)))
        templates = (templates.reshape(-1, len(times)) @ basis).reshape(*TABLE_SHAPE, -1)
        norms = np.linalg.norm(templates, axis=-1, keepdims=True)
        templates /= norms
        solvers = np.stack([templates, *_compute_step_solvers(templates)], axis=2).reshape(norms.size, 3, -1)
        coarse_cells = np.arange(norms.size).reshape(TABLE_SHAPE)[:: COARSE_STRIDE[0], :: COARSE_STRIDE[1]]
        return cls(basis, norms.ravel(), solvers, coarse_cells.ravel())

    def fit(self, concentrations: Array) -> dict[str, Array]:
        """Return `ktrans` in 1/min and `ve` for curves in mM."""
        curves = concentrations.astype(np.float32, copy=False) @ self.basis
        cells = self.coarse_cells[(curves @ self.solvers[self.coarse_cells, 0].T).argmax(axis=1)]
        solutions = self._solve_cells(curves, cells)
        active, trust_radius = np.flatnonzero(solutions[:, 0] > 0), np.ones(len(curves), np.float32)
        for _ in range(ITERATION_COUNT):
            proposed = _apply_steps(current := cells[active], solutions[active], trust_radius[active])
            active, proposed = active[proposed != current], proposed[proposed != current]
            candidates = self._solve_cells(curves.take(active, axis=0), proposed)
            improved = candidates[:, 0] > solutions[active, 0]
            cells[active[improved]], solutions[active[improved]] = proposed[improved], candidates[improved]
            trust_radius[active[~improved]] /= 3
        ktrans = np.maximum(solutions[:, 0], 0) / self.template_norms[cells]
        return {"ktrans": ktrans, "ve": np.minimum(ktrans / KEP_VALUES[cells // TABLE_SHAPE[1]], 1)}

    def _solve_cells(self, curves: Array, cells: Array) -> Array:
        return np.asarray(np.einsum("npk,nk->np", self.solvers.take(cells, axis=0), curves))


def _compute_templates(lags: Array) -> Array:
    """Return the concentration for Ktrans = 1 at `lags` seconds into the input function, as (kep, ...)."""
    step = DELAY_STEP / 2
    plasma = compute_parker_aif(np.arange(0, lags.max() + 2 * step, step)) * step / 60
    decay, curves = np.exp(-KEP_VALUES * step / 60), np.zeros((len(plasma), len(KEP_VALUES)), np.float32)
    concentration = np.zeros(len(KEP_VALUES))
    for index in range(1, len(plasma)):  # the trapezoid rule
        curves[index] = concentration = (concentration + plasma[index - 1] / 2) * decay + plasma[index] / 2
    fractions, indices = np.modf(np.maximum(lags / step, 0).astype(np.float32))
    curves, indices = np.ascontiguousarray(curves.T), indices.astype(int)
    return np.asarray(curves.take(indices, axis=1) + fractions * np.diff(curves).take(indices, axis=1))


def _compute_principal_components(templates: Array) -> Array:
    unit_templates = templates / np.linalg.norm(templates.astype(float), axis=1, keepdims=True)
    energies, components = np.linalg.eigh(unit_templates.T @ unit_templates / len(unit_templates))
    return np.asarray(components[:, energies.cumsum() > DISCARDED_ENERGY], np.float32)


def _compute_step_solvers(templates: Array) -> list[Array]:
    """Return the least-squares operator for a step along each axis of the table."""
    kep, delay = (g - templates * _dot_rows(g, templates) for g in np.gradient(templates, axis=(0, 1)))
    ridge = 1e-9  # Sparse sampling may leave the delay undetermined.
    a, b, c = _dot_rows(kep, kep) + ridge, _dot_rows(kep, delay), _dot_rows(delay, delay) + ridge
    return [numerator / (a * c - b * b) for numerator in (c * kep - b * delay, a * delay - b * kep)]


def _apply_steps(cells: Array, solutions: Array, trust_radius: Array) -> Array:
    """Return the cells that the Gauss-Newton steps lead to, at most `trust_radius` coarse cells away."""
    amplitude, *steps = solutions.T
    distance = np.maximum(np.abs(steps[0]) / COARSE_STRIDE[0], np.abs(steps[1]) / COARSE_STRIDE[1])
    scale = np.maximum(distance / trust_radius, amplitude)
    indices = np.add(np.divmod(cells, TABLE_SHAPE[1]), np.rint(steps / scale).astype(int))
    return np.asarray(np.ravel_multi_index(tuple(indices), TABLE_SHAPE, mode="clip"))


def _dot_rows(first: Array, second: Array) -> Array:
    return np.asarray(np.einsum("...k,...k->...", first, second)[..., None])
