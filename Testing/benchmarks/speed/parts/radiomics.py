"""The bundled radiomics model, from the files to the report."""

from functools import partial

from benchmarks.speed.context import make_row
from benchmarks.speed.measure import time_function
from benchmarks.speed.table import COMMAND, PYTHON
from hypercombiner.inference.evidence import Evidence
from hypercombiner.inference.sources.radiomics import RadiomicsSource
from hypercombiner.models.network_models import load_models
from hypercombiner.radiomics import BUNDLED_RADIOMICS_MODELS
from hypercombiner.radiomics.model import load_radiomics_model


def generate_rows(context):
    models, model = load_models(device="cpu"), load_radiomics_model(BUNDLED_RADIOMICS_MODELS[0])
    for name in ("study", "gland-150ml"):
        timing = context.time_command(
            "radiomics", "predict", *context.get_segment_arguments(name), once=name != "study"
        )
        yield make_row("Radiomics prediction", COMMAND, name, timing)
        evidence = Evidence.gather(context.load_case(name), models)
        timing = time_function(partial(evidence.with_source, RadiomicsSource(model)))
        yield make_row("Radiomics prediction", PYTHON, name, timing)
