"""`hypercombiner convert`."""

import logging
from argparse import Namespace

from hypercombiner.cli.arguments import parse_case_files
from hypercombiner.cli.output import format_error
from hypercombiner.io.conversion import convert_study, write_converted_study
from hypercombiner.io.dicom.inputs import DicomInputs
from hypercombiner.io.dicom.listing import format_series_table
from hypercombiner.io.dicom.stack import SliceStack

logger = logging.getLogger(__name__)


def run_convert(args: Namespace) -> int:
    files = parse_case_files(args)
    dicom = DicomInputs(files.dicom, series_numbers=files.series, study_number=files.study)
    if args.list:
        stacks: dict[str, SliceStack] = {}
        try:
            stacks, notes = dicom.select_mri()
        finally:  # The table is most useful when the selection fails.
            print(format_series_table(dicom.study, stacks))
        lines = [f"{name}: {stack}" for name, stack in stacks.items()]
    else:
        converted = convert_study(dicom, files.values)
        notes = write_converted_study(converted, args.out)["notes"]
        lines = [f"{name}.nii.gz: {source}" for name, source in converted.sources.items()]
        for name, error in converted.errors.items():
            logger.warning("%s was not converted: %s", name, format_error(error))
    for line in (*lines, *(f"Note: {note}" for note in notes)):
        print(line)
    return 0
