"""HyperCombiner's engine: files -> Case -> Evidence -- Rule --> Result.

Each public name is imported on first use, because importing torch takes a second.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from hypercombiner.utils.version import __version__ as __version__

_EXPORTS = {
    "data.case": ["Case"],
    "data.volume": ["Grid", "Volume"],
    "errors": ["InputError"],
    "inference.evidence": ["Evidence"],
    "inference.result": ["Result"],
    "inference.runner": ["Runner"],
    "io.cases": ["CaseFiles", "load_case"],
    "models.network_models": ["load_models"],
    "postprocessing.lesions": ["Lesion"],
    "reporting.results": ["write_results"],
    "rules": ["DecisionTable", "LinearMixture", "Stacking", "ZonalRule", "load_rule", "preset", "save_rule"],
}
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names}

if TYPE_CHECKING:
    from hypercombiner.data.case import Case as Case
    from hypercombiner.data.volume import Grid as Grid
    from hypercombiner.data.volume import Volume as Volume
    from hypercombiner.errors import InputError as InputError
    from hypercombiner.inference.evidence import Evidence as Evidence
    from hypercombiner.inference.result import Result as Result
    from hypercombiner.inference.runner import Runner as Runner
    from hypercombiner.io.cases import CaseFiles as CaseFiles
    from hypercombiner.io.cases import load_case as load_case
    from hypercombiner.models.network_models import load_models as load_models
    from hypercombiner.postprocessing.lesions import Lesion as Lesion
    from hypercombiner.reporting.results import write_results as write_results
    from hypercombiner.rules import DecisionTable as DecisionTable
    from hypercombiner.rules import LinearMixture as LinearMixture
    from hypercombiner.rules import Stacking as Stacking
    from hypercombiner.rules import ZonalRule as ZonalRule
    from hypercombiner.rules import load_rule as load_rule
    from hypercombiner.rules import preset as preset
    from hypercombiner.rules import save_rule as save_rule
else:
    __all__ = list(_MODULES)

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return [*globals(), *_MODULES]
