"""Write a result's maps and reports, and compare each DICOM export with a dedicated tool."""

import sys
from functools import partial
from pathlib import Path

import SimpleITK as sitk

from benchmarks.speed.context import make_row
from benchmarks.speed.inputs import T2W_SERIES
from benchmarks.speed.measure import run_command, time_function
from benchmarks.speed.table import COMMAND, PYTHON
from hypercombiner.inference.evidence import Evidence
from hypercombiner.io.images import read_image, write_image
from hypercombiner.models.network_models import load_models
from hypercombiner.reporting.export.writer import write_exports
from hypercombiner.reporting.results import write_results
from hypercombiner.rules import preset

BIN = Path(sys.executable).parent
THRESHOLD = 0.1  # So that there are lesions to write.


def time_map_writing(results_directory, output_directory):
    """Time the engine and SimpleITK, each at its fastest compression."""
    maps = {output_directory / path.name: read_image(path) for path in results_directory.glob("*.nii.gz")}
    timing = time_function(lambda: [write_image(volume, path) for path, volume in maps.items()])
    images = {path: volume.to_sitk() for path, volume in maps.items()}
    peer_timing = time_function(
        lambda: [sitk.WriteImage(image, path, True, 1) for path, image in images.items()]
    )
    return timing, {"SimpleITK": peer_timing}


def prepare_dcmqi(results_directory, series, output_directory, pattern, reader, writer):
    """Convert our objects to dcmqi's input, and return a function that writes them again with dcmqi."""
    commands = []
    for path in results_directory.glob(pattern):
        (directory := output_directory / path.name).mkdir()
        run_command(BIN / reader, "--inputDICOM", path, "--outputDirectory", directory)
        (metadata,) = directory.glob("*.json")
        images = sorted(directory.glob("*.nrrd"), key=lambda image: image.stem.zfill(9))
        image_arguments = (
            ["--inputImageList", ",".join(map(str, images))] if "seg" in writer else ["--inputImage", *images]
        )
        source = "--inputMetadata", metadata, "--inputDICOMDirectory", series
        commands.append([BIN / writer, *image_arguments, *source, "--outputDICOM", directory / "dcmqi.dcm"])
    return lambda: [run_command(*command) for command in commands]


def prepare_plastimatch(results_directory, series, output_directory):
    """Convert our RTSTRUCT to masks, and return a function that writes it again with plastimatch."""
    source = "--referenced-ct", series
    masks = "--fixed", results_directory / "zones.nii.gz", "--output-prefix", output_directory / "masks"
    run_command("plastimatch", "convert", "--input", results_directory / "contours.rtstruct.dcm", *masks)
    paths = "--input-prefix", output_directory / "masks", "--output-dicom", output_directory
    return partial(run_command, "plastimatch", "convert", *paths, *source)


PEERS_BY_FORMAT = {
    "seg": (
        "dcmqi",
        partial(prepare_dcmqi, pattern="*.seg.dcm", reader="segimage2itkimage", writer="itkimage2segimage"),
    ),
    "pmap": (
        "dcmqi",
        partial(prepare_dcmqi, pattern="*.pmap.dcm", reader="paramap2itkimage", writer="itkimage2paramap"),
    ),
    "rtstruct": ("plastimatch", prepare_plastimatch),
}


def time_case(context, name, models):
    case, results_directory = context.load_case(name), context.make_output_directory()
    result = Evidence.gather(case, models).under(preset("pirads", case.inputs, THRESHOLD))
    timing = time_function(lambda: write_results(case, result, context.make_output_directory()))
    report = write_results(case, result, results_directory, [*PEERS_BY_FORMAT])

    def time_peer(prepare):
        return time_function(
            prepare(results_directory, context.get_input(name) / T2W_SERIES, context.make_output_directory()),
            once=name != "study",
        )

    def time_export(kind):
        return time_function(
            lambda: write_exports(case, result, report, [kind], context.make_output_directory())
        )

    yield make_row("Write maps and reports", PYTHON, name, timing)
    yield make_row(
        "Write the maps alone",
        PYTHON,
        name,
        *time_map_writing(results_directory, context.make_output_directory()),
    )
    for kind, (tool, prepare) in PEERS_BY_FORMAT.items():
        yield make_row(f"Export `{kind}`", PYTHON, name, time_export(kind), {tool: time_peer(prepare)})
    yield make_row("Export `sr`, with `seg`", PYTHON, name, time_export("sr"))


def generate_rows(context):
    models = load_models(device="cpu")
    for name in ("study", "study-1024"):
        yield from time_case(context, name, models)
        segment = "segment", context.get_input(name), "--threshold", THRESHOLD, "--export", "all"
        yield make_row("Segment and export all", COMMAND, name, context.time_command(*segment, once=True))
