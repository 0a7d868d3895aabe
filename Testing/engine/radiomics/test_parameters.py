import json
import math
from contextlib import suppress

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from hypercombiner.data.volume import Volume
from hypercombiner.errors import InputError
from hypercombiner.radiomics.binning import Binning
from hypercombiner.radiomics.errors import ParameterFileError
from hypercombiner.radiomics.extract import feature_maps
from hypercombiner.radiomics.families import FAMILIES
from hypercombiner.radiomics.parameters import read_parameters
from support.fuzzing import mutate_document
from support.geometry import make_axial_volume

SAMPLE = """
imageType:
  Original: {}
  LoG: {sigma: [2, 3.5], binWidth: 2.5}
  Wavelet: {binCount: 16, voxelArrayShift: 0}
featureClass:
  shape:
  ngtdm: []
  glcm: [Contrast]
setting:
  binWidth: 5
  voxelArrayShift: 300
  label: 2
  weightingNorm:
  distances: [1]
  correctMask: true
voxelSetting:
  kernelRadius: 2
  initValue: nan
  voxelBatch: 10000
"""


@pytest.fixture
def read_text(tmp_path):
    def write_and_read(text, name="params.yaml", encoding="utf-8"):
        (tmp_path / name).write_text(text, encoding=encoding)
        return read_parameters(tmp_path / name)

    return write_and_read


def test_file_is_read_with_its_per_image_overrides(read_text):
    parameters = read_text(SAMPLE)
    settings = parameters.extraction
    assert (parameters.label, settings.kernel_radius) == (2, 2)
    assert math.isnan(parameters.outside)
    assert settings.list_images()[:4] == [
        "original",
        "log-sigma-2-0-mm-3D",
        "log-sigma-3-5-mm-3D",
        "wavelet-LLL",
    ]
    assert settings.feature_names == (*(f"ngtdm_{name}" for name in FAMILIES["ngtdm"]), "glcm_Contrast")
    assert [settings.get_binning(name) for name in settings.list_images()[:4]] == [
        Binning(5),
        Binning(2.5),
        Binning(2.5),
        Binning(count=16),
    ]
    assert (settings.get_shift("original"), settings.get_shift("wavelet-HLH")) == (300, 0)


def test_defaults_are_those_of_pyradiomics(read_text):
    parameters = read_text("setting: {}")
    settings = parameters.extraction
    assert (parameters.label, parameters.outside) == (1, 0)
    assert (settings.kernel_radius, settings.get_binning("original")) == (1, Binning(25))
    assert len(settings.list_features()) == 93


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_and_other_encodings_give_the_same_settings(read_text, encoding):
    as_json = json.dumps(yaml.safe_load(SAMPLE), indent="\t")
    assert read_text(as_json, "params.JSON", encoding).extraction == read_text(SAMPLE).extraction
    assert read_text(SAMPLE, encoding=encoding).extraction == read_text(SAMPLE).extraction


def test_bin_count_overrides_bin_width_unless_it_is_empty(read_text):
    text = (
        "{setting: {binCount: 8, binWidth: 3}, imageType: {Original: {binWidth: 4}, Gradient: {binCount: }}}"
    )
    settings = read_text(text).extraction
    assert (settings.get_binning("original"), settings.get_binning("gradient")) == (
        Binning(count=8),
        Binning(3),
    )


def test_interpolator_can_be_a_number_and_an_empty_one_disables_resampling(read_text):
    text = "setting:\n  resampledPixelSpacing: [1, 1, 0]\n  interpolator: "
    linear = read_text(text + "2").extraction
    assert (linear.spacing, linear.interpolator) == ((1, 1, 0), "sitkLinear")
    assert read_text(text).extraction.spacing is None


@pytest.mark.parametrize(
    ("text", "problem", "key"),
    [
        ("setting: {distances: [1, 2]}", "unsupported", "distances"),
        ("setting: {symmetricalGLCM: false}", "unsupported", "symmetricalGLCM"),
        ("setting: {weightingNorm: euclidean}", "unsupported", "weightingNorm"),
        ("setting: {resegmentRange: [0, 9]}", "unsupported", "resegmentRange"),
        ("setting: {binwidth: 5}", "unknown", "binwidth"),
        ("setting: {binWidth: -5}", "value", "binWidth"),
        ("setting: {binWidth: yes}", "value", "binWidth"),
        ("setting:\n  binWidth: 2,5", "value", "binWidth"),
        ("setting: {voxelArrayShift: 1.0e+300}", "value", "voxelArrayShift"),
        ("setting: {label: 0}", "value", "label"),
        ("setting: {resampledPixelSpacing: [1, 1]}", "value", "resampledPixelSpacing"),
        ("setting: {interpolator: cubic}", "value", "interpolator"),
        ("voxelSetting: {kernelRadius: 5000}", "value", "kernelRadius"),
        ("imageType: {Square: {}}", "unknown", "Square"),
        ("imageType: {LoG: {}}", "value", "sigma"),
        ("imageType: {Wavelet: {level: 2}}", "unsupported", "level"),
        ("imageType: {Wavelet: {wavelet: coif}}", "value", "Wavelet"),
        ("imageType: {Wavelet: {binWidth: 0}}", "value", "binWidth of Wavelet"),
        ("imageType: {LBP2D: {lbp2DMethod: var}}", "value", "lbp2DMethod"),
        ("imageType: {LBP2D: {force2D: true}}", "unsupported", "force2D"),
        ("imageType: [Original]", "value", "imageType"),
        ("featureClass: {glcm: [Homogeneity1]}", "unknown", "Homogeneity1"),
        ("featureClass: {glcm: [], shape: [Compactness1]}", "unknown", "Compactness1"),
        ("featureClass: {glcm: Contrast}", "value", "glcm"),
        ("featureClass: {shape2D: []}", "unknown", "shape2D"),
        ("featureClass: {shape: []}", "value", "featureClass"),
        ("settings: {binWidth: 5}", "unknown", "settings"),
        ("setting: {binWidth: 5}\nsetting: {label: 1}", "duplicate", "setting"),
        ('imageType: {Wavelet: {wavelet: "\\ud800"}}', "value", "Wavelet"),
        ("setting: !!python/object/apply:math.sqrt [4]", "syntax", None),
        ("", "syntax", None),
        ("binWidth 5", "syntax", None),
    ],
)
def test_unsupported_file_is_rejected_with_its_path_and_key(read_text, tmp_path, text, problem, key):
    with pytest.raises(ParameterFileError) as raised:
        read_text(text)
    error = raised.value
    assert (error.sources, error.problem, error.key) == ((str(tmp_path / "params.yaml"),), problem, key)
    assert key is None or key in error.reason


def test_invalid_value_is_shown_in_the_error(read_text):
    with pytest.raises(ParameterFileError, match="'sitkbspline'"):
        read_text("setting: {interpolator: sitkbspline}")


def test_syntax_error_names_its_line(read_text):
    with pytest.raises(ParameterFileError, match="line 2"):
        read_text("setting:\n\tbinWidth: 5")


@pytest.mark.parametrize(
    "text",
    [
        "setting: {binWidth: 5, voxelArrayShift: 3, normalize: true, normalizeScale: 99, removeOutliers: 3}",
        "setting: {resampledPixelSpacing: [2, 1, 1], interpolator: 2, padDistance: 2, preCrop: true}",
        "setting: {force2D: true, force2Ddimension: 0, distances: [1], label: 1}",
        "voxelSetting: {kernelRadius: 1, maskedKernel: true}",
        "featureClass: {glcm: [Contrast], ngtdm: [], shape: [Sphericity]}",
        "imageType: {LoG: {sigma: [1], binCount: 4}, Wavelet: {wavelet: haar}}",
        "imageType: {LBP2D: {lbp2DRadius: 1, lbp2DSamples: 8, lbp2DMethod: ror}}",
        "imageType: {LBP3D: {lbp3DLevels: 1, lbp3DIcosphereRadius: 1, lbp3DIcosphereSubdivision: 0}}",
    ],
)
@given(st.data())
def test_fuzzed_file_is_rejected_or_gives_finite_maps(tmp_path_factory, text, data):
    image = make_axial_volume(np.random.default_rng(0).integers(300, size=(6, 7, 8), dtype=np.int16))
    mask, path = (
        Volume(np.pad(np.ones((2, 3, 4), bool), 2), image.grid),
        tmp_path_factory.getbasetemp() / "p.json",
    )
    path.write_text(json.dumps(data.draw(mutate_document(yaml.safe_load(text)))))
    with suppress(InputError):
        settings = read_parameters(path).extraction.model_copy(
            update={"feature_names": ["firstorder_Energy"]}
        )
        assert all(np.isfinite(volume.array).all() for _, volume in feature_maps(image, mask, settings))
