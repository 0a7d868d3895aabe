"""Every command's arguments and help text. Nothing that this module imports may import numpy."""

import re
from argparse import ArgumentParser, _ArgumentGroup, _SubParsersAction
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from hypercombiner.alignment import METHODS, NO_REGISTRATION
from hypercombiner.cli.output import get_flag
from hypercombiner.data.modalities import CLINICAL_VALUES, DCE, IMAGES, MODALITIES, get_display_name
from hypercombiner.radiomics import BUNDLED_RADIOMICS_MODELS
from hypercombiner.radiomics.families import FAMILIES
from hypercombiner.reporting.export import EXPORT_FORMATS
from hypercombiner.significance import BUNDLED_CLASSIFIERS, DEFAULT_CLASSIFIER
from hypercombiner.utils.version import __version__

_METRICS = "dice, hd95, recall, precision, false_positives, auc, dice_small, dice_large, ap, auroc, froc"
_DICOM_HELP = "one patient's DICOM study: a directory, a DICOMDIR or a zip file"
_RADIOMICS_HELP = f"a file, a directory or a bundled model ({', '.join(BUNDLED_RADIOMICS_MODELS)})"


def create_parser() -> ArgumentParser:
    description = "Localise prostate cancer on MRI. For research use only."
    root = ArgumentParser(prog="hypercombiner", description=description)
    root.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    # The values of the options that only some commands have.
    root.set_defaults(rule=None, alpha=None, beta=None, model=None, export=None, point=None, smooth=False)
    root.set_defaults(significance=DEFAULT_CLASSIFIER, pet_registered=False, trust_kinds=False)
    commands = root.add_subparsers(required=True, metavar="COMMAND")

    parser = _add_command(commands, "demo", "segment a simulated case", requires_output=False)
    parser.add_argument("--out", type=Path, metavar="DIR", default="demo", help="directory (default: demo)")
    _add_rule_arguments(parser)
    _add_model_arguments(parser)
    _add_result_arguments(parser, exports=False)

    parser = _add_command(commands, "segment", "segment the gland, its zones and its lesions in one study")
    _add_evidence_argument(_add_case_arguments(parser))
    _add_rule_arguments(parser)
    _add_model_arguments(parser)
    _add_result_arguments(parser)

    parser = _add_command(commands, "batch", "segment every case of a cohort, resuming a previous run")
    parser.add_argument("--redo", action="store_true", help="also rerun the cases that are already finished")
    _add_cohort_arguments(parser)
    _add_rule_arguments(parser)
    _add_model_arguments(parser)
    _add_result_arguments(parser, points=False)  # A position has no meaning across patients.

    parser = _add_command(commands, "convert", "convert a DICOM study to NIfTI files", requires_output=False)
    parser.add_argument("dicom", type=Path, metavar="DICOM_DIR", help=_DICOM_HELP)
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("--out", type=Path, metavar="DIR", help="output directory")
    add("--list", action="store_true", help="only list the series, and show which would be used")
    _add_series_arguments(parser)
    group = parser.add_argument_group("SUV parameters (override the DICOM tags)")
    _add_clinical_values(group, ("weight_kg", "height_cm", "activity_mbq", "uptake_minutes"))

    parser = _add_command(commands, "evaluate", "evaluate a rule on a cohort with ground-truth lesions")
    _add_rule_arguments(parser)
    _add_evaluation_arguments(parser, "compares the rule with the pirads preset")

    parser = _add_command(commands, "discover", "select the best rule on a cohort, and test it")
    _add_evaluation_arguments(parser, "ranks the rules")

    parser = _add_command(commands, "rules", "list or explain the decision tables", requires_output=False)
    parser.add_argument("number", nargs="?", type=int, metavar="NUMBER", help="0 to 255 (default: list all)")
    parser.add_argument("--json", action="store_true", help="print JSON")

    parser = _add_command(commands, "radiomics", "compute voxel-wise radiomics", requires_output=False)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    _add_feature_arguments(_add_command(commands, "features", "compute radiomic feature maps of an image"))

    # This is `segment`, with a rule that uses only the radiomics map.
    parser = _add_command(commands, "predict", "predict tumour and grade in one study with a radiomics model")
    parser.set_defaults(alpha="radiomics=1")
    _add_case_arguments(parser)
    add = (group := parser.add_argument_group("model")).add_argument
    text, default = f"radiomics model: {_RADIOMICS_HELP} (default: %(default)s)", BUNDLED_RADIOMICS_MODELS[0]
    add("--model", "--radiomics", dest="radiomics", default=default, metavar="MODEL", help=text)
    text = "lesion probability threshold (default: 0.5)"
    add("--threshold", type=float, default=0.5, metavar="T", help=text)
    _add_execution_arguments(group)
    _add_result_arguments(parser)
    return root


def add_device_argument(parser: ArgumentParser | _ArgumentGroup) -> None:
    text = "where the networks run (default: auto, which uses CUDA if it is available)"
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto", help=text)


def _add_command(
    commands: "_SubParsersAction[ArgumentParser]", name: str, summary: str, *, requires_output: bool = True
) -> ArgumentParser:
    parser = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
    parser.set_defaults(command=name)
    if requires_output:
        parser.add_argument("--out", type=Path, metavar="DIR", required=True, help="output directory")
    return parser


def _add_case_arguments(parser: ArgumentParser) -> _ArgumentGroup:
    parser.add_argument("dicom", nargs="?", type=Path, metavar="DICOM_DIR", help=_DICOM_HELP)
    inputs = parser.add_argument_group("inputs", "Each is an image file, or a DICOM series' directory.")
    add_path = partial(inputs.add_argument, type=Path, metavar="F")
    for name in MODALITIES:
        units = "; a file must be in body-weight SUV" if name == "pet" else ""
        add_path(f"--{name}", help=f"{get_display_name(name)} image{units}")
    add_path("--ct", help="CT of the PET/CT, used to register the PET to the MRI")
    add_path("--zones", help="zone label map (1 peripheral, 2 transition); required without T2W")
    for name in DCE:
        add_path(f"--{name}", help=f"{get_display_name(name)} map for radiomics (default: computed from DCE)")
    _add_loading_arguments(inputs)
    title = "clinical values (for SUV, PSA density and radiomics models)"
    _add_clinical_values(parser.add_argument_group(title), CLINICAL_VALUES)
    return inputs


def _add_cohort_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("cohort", type=Path, metavar="COHORT", help="a CSV manifest, or a directory of cases")
    text = "run on a Dask cluster: the scheduler's address, such as tcp://host:8786, or its scheduler file"
    parser.add_argument("--scheduler", metavar="ADDRESS", help=text)
    text = "A path replaces the cohort's file. Put {case} for the case name: --zones 'masks/{case}.nii.gz'"
    inputs = parser.add_argument_group("inputs", text)
    for name in (*IMAGES, "ct", "zones"):
        inputs.add_argument(f"--{name}", type=Path, metavar="F")
    _add_loading_arguments(inputs)
    _add_evidence_argument(inputs)


def _add_loading_arguments(group: _ArgumentGroup) -> None:
    _add_series_arguments(group)
    text = "confirm that the PET is registered to the MRI, although their frames of reference differ"
    group.add_argument("--pet-registered", action="store_true", help=text)
    text = "accept each MR image as the given sequence type, even if its contrast suggests another"
    group.add_argument("--trust-kinds", action="store_true", help=text)


def _add_series_arguments(group: ArgumentParser | _ArgumentGroup) -> None:
    text = "select a DICOM series by number, such as dwi=6 (see `convert --list`); may be repeated"
    group.add_argument("--series", action="append", metavar="NAME=N", help=text)
    group.add_argument("--study", type=int, metavar="N", help="select the Nth study, oldest first")


def _add_evidence_argument(group: _ArgumentGroup) -> None:
    text = "add your own probability map as a rule input called NAME; may be repeated"
    group.add_argument("--evidence", action="append", metavar="NAME=F", help=text)


def _add_clinical_values(group: _ArgumentGroup, names: Iterable[str]) -> None:
    for name in names:
        group.add_argument(get_flag(name), type=float, metavar="N", help=CLINICAL_VALUES[name][0])


def _add_rule_arguments(parser: ArgumentParser) -> None:
    # Before Python 3.14, argparse reads the value in `--beta -0.2,18,18,-8.5` as an unknown option.
    parser._negative_number_matcher = re.compile(r"-\.?\d")
    group = parser.add_argument_group("rule")
    add = group.add_mutually_exclusive_group().add_argument
    text = (
        "a preset, a rule number, a rule file, or `default`: the model's rule for the case's images, and "
        "otherwise pirads, or pirads+pet if the case has PET"
    )
    add("--rule", metavar="PRESET|NUMBER|FILE", help=text)
    add("--alpha", metavar="A,B,C", help="mixture weights for T2W,DWI,ADC[,PET], or by name: t2w=0.6,adc=0.4")
    text = "stacking weights for T2W,DWI,ADC[,PET] and then the bias, or by name: dwi=18,bias=-9"
    add("--beta", metavar="B1,B2,B3,BIAS", help=text)
    text = "lesion probability threshold (default: the rule file's or default rule's, else the model's)"
    group.add_argument("--threshold", type=float, metavar="T", help=text)


def _add_model_arguments(parser: ArgumentParser) -> None:
    add = (group := parser.add_argument_group("models")).add_argument
    add("--model", type=Path, metavar="PATH", help="model file or directory (default: the bundled models)")
    add("--radiomics", metavar="MODEL", help=f"add a radiomics model as a rule input: {_RADIOMICS_HELP}")
    _add_execution_arguments(group)


def _add_execution_arguments(group: _ArgumentGroup) -> None:
    text = (
        "register DWI and ADC to the T2W, if that improves their alignment; `none` only measures the offset "
        "(default: the lesion model's method; without a value: %(const)s)"
    )
    group.add_argument(
        "--register", nargs="?", const=METHODS[0], choices=(*METHODS, NO_REGISTRATION), help=text
    )
    add_device_argument(group)


def _add_result_arguments(parser: ArgumentParser, *, points: bool = True, exports: bool = True) -> None:
    add = parser.add_argument_group("results").add_argument
    text = (
        f"significance classifier: {', '.join(BUNDLED_CLASSIFIERS)}, a file or a directory; "
        f"`{DEFAULT_CLASSIFIER}` uses the lesion model's own score if it has one"
    )
    add("--significance", default=DEFAULT_CLASSIFIER, metavar="MODEL", help=f"{text} (default: %(default)s)")
    add("--smooth", action="store_true", help="smooth the probability map with an edge-preserving CRF")
    if points:
        text = "also score the significance of this position, in LPS mm; may be repeated"
        add("--point", nargs=3, type=float, action="append", metavar=("L", "P", "S"), help=text)
    if exports:
        formats = ", ".join(f"{name} ({description})" for name, description in EXPORT_FORMATS.items())
        text = f"also write DICOM objects: all, or a comma-separated list of {formats}"
        add("--export", action="append", metavar="FORMATS", help=text)


def _add_evaluation_arguments(parser: ArgumentParser, metric_purpose: str) -> None:
    add = parser.add_argument_group("evaluation").add_argument
    text = f"metric that {metric_purpose}: {_METRICS} (default: dice)"
    add("--metric", type=str.lower, choices=_METRICS.split(", "), default="dice", metavar="NAME", help=text)
    zones = ["gland", "peripheral", "transition"]
    add("--zone", type=str.lower, choices=zones, default="gland", help="where to measure (default: gland)")
    add("--inputs", metavar="A,B,C", help="inputs of the rules (default: those that most cases have)")
    add("--seed", type=int, default=0, metavar="N", help="seed of the split and all sampling (default: 0)")
    add("--include-trained", action="store_true", help="include training patients (biases metrics upward)")
    add("--uncertainty", action="store_true", help="write an uncertainty map for every case")
    add("--cache", type=Path, metavar="DIR", help="evidence cache that runs can share (default: under --out)")
    _add_cohort_arguments(parser)
    _add_model_arguments(parser)


def _add_feature_arguments(parser: ArgumentParser) -> None:
    add, add_list = parser.add_argument, partial(parser.add_argument, nargs="+", action="extend")
    add("image", type=Path, metavar="IMAGE", help="an image file, or a directory with one DICOM series")
    add("mask", type=Path, metavar="MASK", help="a label map of the voxels to compute, on any grid")
    add("--kernel-radius", type=int, metavar="R", help="use windows of 2R + 1 voxels per side (default: 4)")
    add_binning = parser.add_mutually_exclusive_group().add_argument
    add_binning("--bin-width", type=float, metavar="W", help="grey-level width (default: chosen per image)")
    add_binning("--bin-count", type=int, metavar="N", help="number of grey levels from minimum to maximum")
    text = "any of original, wavelet, gradient, log, lbp-2D and lbp-3D (default: original)"
    add_list("--filters", metavar="NAME", help=text)
    add_list("--log-sigmas", type=float, metavar="MM", help="sigmas of the log filter (default: 1 2 3)")
    text = f"features such as glcm_Contrast, or families: {', '.join(FAMILIES)} (default: all)"
    add_list("--features", metavar="NAME", help=text)
    add("--params", type=Path, metavar="FILE", help="PyRadiomics parameter file; other options override it")
    add("--label", type=int, metavar="L", help="use only this label of the mask (default: all except 0)")
