"""Read volumes from DICOM.

`index` groups files into series, `selection` chooses the series for each input, and `stack` validates and
reads their slices. `suv` and `dce` compute quantitative images.
"""

from hypercombiner.data.modalities import MODALITIES

SERIES_INPUTS = (*MODALITIES, "ct")
"""The inputs that can be selected by DICOM series number."""
PD = "pd"
"""The proton-density image, which is loaded only if a model requires it."""
