"""The options that select and load a cohort's cases, and the digest of an inference configuration."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import hypercombiner
from hypercombiner.data.case import Case
from hypercombiner.errors import InputError, InvalidValueError
from hypercombiner.inference.config import InferenceConfig
from hypercombiner.io.cases import CaseFiles, load_case
from hypercombiner.io.cohort import read_cohort
from hypercombiner.io.cohort_case import CohortCase
from hypercombiner.utils.digest import compute_digest, compute_source_digest


class DirectoryInCohortError(InputError):
    """A directory that a run writes to is inside the cohort."""


@dataclass(frozen=True)
class CaseLoader:
    """The options of `io.cases.load_case`, as one picklable value."""

    pet_registered: bool = False
    required_images: tuple[str, ...] = ()
    trust_kinds: bool = False

    def load_case(self, files: CaseFiles) -> Case:
        options = {"pet_registered": self.pet_registered, "trust_kinds": self.trust_kinds}
        return load_case(files, required_images=self.required_images, **options)


@dataclass(frozen=True)
class CohortConfig:
    """A cohort, the options that load its cases, and where they run."""

    path: Path
    """A CSV manifest, or a directory of cases."""
    overrides: CaseFiles = field(default_factory=CaseFiles)
    """Inputs for every case. Each path must contain `{case}`, and replaces the cohort's file. `series` and
    `study` apply only where the cohort specifies none."""
    pet_registered: bool = False
    trust_kinds: bool = False
    scheduler: str | None = None
    """A Dask scheduler's address or scheduler file. None runs the cases in this process."""

    def read_cases(self, output_directory: Path, *, with_lesions: bool = True) -> list[CohortCase]:
        cases = read_cohort(self.path, with_lesions=with_lesions)
        self.require_outside(output_directory, "output_directory")
        return [replace(case, files=self._apply_overrides(case)) for case in cases]

    def require_outside(self, directory: Path, option: str) -> None:
        if directory.resolve().is_relative_to(self.path.resolve()):
            reason = "the directory is inside the cohort, where a later run would read it as a case"
            raise DirectoryInCohortError(reason, option=option, sources=(str(directory),))

    def create_loader(self, config: InferenceConfig) -> CaseLoader:
        return CaseLoader(self.pet_registered, config.find_extra_images(), self.trust_kinds)

    def _apply_overrides(self, case: CohortCase) -> CaseFiles:
        def expand_pattern(name: str, pattern: Path) -> Path:
            if "{case}" not in str(pattern):
                reason = f"the {name} path must contain {{case}}, or every case would use the same file"
                raise InvalidValueError(reason, name=name, sources=(str(pattern),))
            return Path(str(pattern).replace("{case}", case.name))

        files, common = case.files, self.overrides
        zones = files.zones
        if isinstance(common.zones, tuple):
            zones = expand_pattern("zones", common.zones[0]), expand_pattern("zones", common.zones[1])
        elif common.zones:
            zones = expand_pattern("zones", common.zones)
        return replace(
            files,
            images={**files.images, **{n: expand_pattern(n, p) for n, p in common.images.items()}},
            evidence={**files.evidence, **{n: expand_pattern(n, p) for n, p in common.evidence.items()}},
            zones=zones,
            ct=expand_pattern("ct", common.ct) if common.ct else files.ct,
            series={**common.series, **files.series},
            study=common.study if files.study is None else files.study,
        )


def compute_config_digest(config: InferenceConfig) -> str:
    """Return the digest of the engine's source, the model files and every option except the device.

    It loads no model, so a run that has nothing left to do does not import torch.
    """
    bundled_models = Path(hypercombiner.__file__).with_name("weights")
    values = [
        sorted(value.glob("*.safetensors")) if isinstance(value, Path) and value.is_dir() else value
        for value in (bundled_models, *vars(replace(config, device="auto")).values())
    ]
    return compute_digest(compute_source_digest(hypercombiner), values)
