import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from hypercombiner.data.checks import UnusableImageError
from hypercombiner.data.modalities import MRI
from hypercombiner.inference.evidence import Evidence
from hypercombiner.inference.runner import CPU_FALLBACK_NOTE, Runner
from hypercombiner.models.network_models import load_models
from hypercombiner.rules import preset
from support.tiny_models import TINY_MODELS, TINY_RADIOMICS, TINY_SIGNIFICANCE

PIRADS = preset("pirads", MRI)


def create_runner(**options):
    return Runner(TINY_MODELS, significance=TINY_SIGNIFICANCE, **options)


def simulate_gpu_error(monkeypatch, step, error):
    """Make `step` raise `error` until the models have been loaded for the CPU."""
    devices = []

    def load_models_on_cpu(path, device):
        devices.append(device)
        if step == "load" and device != "cpu":
            raise error
        return load_models(path, "cpu")

    monkeypatch.setattr("hypercombiner.inference.runner.load_models", load_models_on_cpu)
    if step != "load":
        original = getattr(Evidence, step)

        def run_step(*arguments):
            if devices[-1] != "cpu":
                raise error
            return original(*arguments)

        monkeypatch.setattr(Evidence, step, run_step)


@pytest.mark.parametrize(
    ("step", "error"),
    [
        ("load", RuntimeError("CUDA error: out of memory")),
        ("gather", torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")),
        ("under", RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")),
    ],
)
def test_running_out_of_gpu_memory_falls_back_to_the_cpu(monkeypatch, phantom, phantom_evidence, step, error):
    expected = phantom_evidence.under(PIRADS)
    simulate_gpu_error(monkeypatch, step, error)
    runner = create_runner()
    runner.read(phantom.case)
    result = runner.under(PIRADS)
    assert runner.config.device == "cpu"
    assert result.provenance.notes.count(CPU_FALLBACK_NOTE) == 1
    assert np.array_equal(result.labels, expected.labels)


def test_other_gpu_errors_propagate(monkeypatch, phantom):
    simulate_gpu_error(monkeypatch, "gather", error := RuntimeError("illegal memory access"))
    with pytest.raises(RuntimeError) as raised:
        create_runner().read(phantom.case)
    assert raised.value is error


def test_a_preset_omits_a_dwi_whose_b_value_is_too_low(zoned_case):
    runner = create_runner(device="cpu")
    runner.read(replace(zoned_case, acquisitions={"dwi": {"manufacturer": "", "b_value": 400}}))
    result = runner.under()
    assert result.rule.used_inputs == ("t2w", "adc")
    assert any(note.startswith("DWI was not used") and "400" in note for note in result.provenance.notes)
    with pytest.raises(UnusableImageError) as raised:
        runner.under(PIRADS)
    assert raised.value.problem == "low_b_value"


def test_the_summary_suggests_the_option_that_makes_an_image_usable(zoned_case):
    runner, adc = create_runner(device="cpu"), zoned_case.images["adc"]
    case = replace(zoned_case, images={"dwi": adc, "adc": adc})
    for trust_kinds, expected in [(False, ("trust_kinds",)), (True, ())]:
        runner.read(replace(case, trust_kinds=trust_kinds))
        assert runner.summarise_case().suggested_options == expected


def test_radiomics_is_one_more_input_and_progress_never_decreases(zoned_case):
    runner, fractions = create_runner(device="cpu", radiomics=TINY_RADIOMICS), []
    evidence = runner.read(zoned_case, lambda _, fraction: fractions.append(fraction))
    assert tuple(evidence.encodings) == runner.get_inputs(zoned_case) == (*MRI, "radiomics")
    assert evidence.provenance.models["radiomics"] == runner.radiomics.summary
    assert evidence.provenance.radiomics["images"] == ["t2w"]
    assert [0, *fractions, 1] == sorted([0, *fractions, 1])


def test_segmenting_imports_no_slow_library_that_it_does_not_need():
    slow_modules = {"monai", "numba", "matplotlib", "highdicom", "sklearn", "scipy.stats", "scipy.signal"}
    code = (
        "import sys, hypercombiner as hc; hc.load_case, hc.write_results;"
        "hc.Runner(sys.argv[1], significance=sys.argv[2]);"
        f"print(*sys.modules.keys() & {slow_modules})"
    )
    command = [sys.executable, "-c", code, TINY_MODELS, TINY_SIGNIFICANCE]
    assert subprocess.check_output(command, text=True).strip() == ""
