"""Index, read and convert DICOM series."""

from functools import partial

import SimpleITK as sitk

from benchmarks.speed.context import make_row
from benchmarks.speed.measure import run_command, time_function
from benchmarks.speed.table import COMMAND, PYTHON
from hypercombiner.io.conversion import convert_study, write_converted_study
from hypercombiner.io.dicom.index import index_series
from hypercombiner.io.dicom.inputs import DicomInputs


def index_with_engine(study):
    return [series.sequence_type for series in index_series(study)]


def index_with_simpleitk(study):
    """List only the series UIDs, which takes one pass. Listing each one's files would take another."""
    return [uid for path in study.iterdir() for uid in sitk.ImageSeriesReader.GetGDCMSeriesIDs(str(path))]


def convert_with_engine(context, study):
    write_converted_study(convert_study(DicomInputs(study), {}), context.make_output_directory())


def convert_with_dcm2niix(context, study):
    run_command("dcm2niix", "-z", "y", "-1", "-o", context.make_output_directory(), study)


def generate_rows(context):
    for name in ("study", "dce-300"):
        study = context.get_input(name)
        timing = time_function(partial(index_with_engine, study))
        peer_timing = time_function(partial(index_with_simpleitk, study), once=name != "study")
        yield make_row("Index DICOM", PYTHON, name, timing, {"SimpleITK": peer_timing})
    for feature, subdirectory, names in (
        ("Convert MRI", "", ("study", "study-1024")),
        ("Convert PET to SUV", "pet", ("pet-pelvis", "pet-body")),
    ):
        for name in names:
            study = context.get_input(name) / subdirectory
            peers = {"dcm2niix": time_function(partial(convert_with_dcm2niix, context, study))}
            yield make_row(feature, COMMAND, name, context.time_command("convert", study), peers)
            yield make_row(
                feature, PYTHON, name, time_function(partial(convert_with_engine, context, study)), peers
            )
