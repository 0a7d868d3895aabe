"""Evidence from a radiomics model."""

from dataclasses import replace
from typing import override

import numpy as np

from hypercombiner.data.case import Case
from hypercombiner.data.modalities import RADIOMICS
from hypercombiner.data.region import Region
from hypercombiner.inference.sources.base import Encoding, EvidenceSource, ProgressCallback
from hypercombiner.radiomics.model import RadiomicsModel
from hypercombiner.radiomics.predict import predict_radiomics


class RadiomicsSource(EvidenceSource):
    """Provides the model's tumour probability in the gland. It has no data in the margin around it."""

    name = RADIOMICS

    def __init__(self, model: RadiomicsModel, progress: ProgressCallback = lambda *_: None) -> None:
        self.metadata = self.model = model
        self.required_images, self.progress = model.required_images, progress

    @override
    def encode_case(self, case: Case, region: Region) -> Encoding:
        zones = region.zones.embed(case.grid.to_canonical())
        prediction = predict_radiomics(self.model, case, zones, self.progress)
        tumour = np.where(region.extract_values(zones), region.extract_values(prediction.tumour), np.nan)
        return replace(
            Encoding.from_probability(tumour, *prediction.notes),
            high_grade=region.extract_values(prediction.grade) if prediction.grade else None,
            details={
                "images": list(self.required_images),
                "values": {name: case.values[name] for name in self.model.required_values},
                "features": dict(self.model.feature_importances),
                "filtered_images": self.model.card.extraction.with_all_filters().list_images(),
            },
        )
