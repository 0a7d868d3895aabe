"""A simulated cohort in the layout of PROSTATEx_masks, with its irregular file names."""

import numpy as np

from hypercombiner.data.volume import Volume
from hypercombiner.io.images import write_image
from hypercombiner.io.prostatex_masks import GRADE_TABLE
from support.tiny_cohort import GRID, make_case


def make_graded_case(seed):
    """Return `make_case`, with the diffusion images and `lesion_adc` shifted by one voxel."""
    volumes = make_case(seed)
    sources = {"dwi": "dwi", "adc": "adc", "lesion_adc": "lesion"}
    return volumes | {name: Volume(np.roll(volumes[s].array, 1, axis=1), GRID) for name, s in sources.items()}


def write_published_cohort(root, grades, dwi_patients=()):
    """Write one finding per patient. `grades` has its grade group, by patient number."""
    rows = ["ID,Clinically Significant,Gleason Grade Group"]
    for patient, grade in grades.items():
        volumes, name = make_graded_case(patient), f"ProstateX-{patient:04}"
        irregular_name = name if patient % 2 else f"Prostatex_{patient:03}"
        files = {
            f"Files/lesions/Images/T2/{name}_t2_tse_tra_4.nii.gz": volumes["t2w"],
            f"Files/lesions/Images/ADC/{irregular_name}_ep2d_diff_tra_7.nii.gz": volumes["adc"],
            f"Files/lesions/Masks/T2/{name}-Finding1-t2_tse_tra_ROI.nii.gz": volumes["lesion"],
            f"Files/lesions/Masks/ADC/{irregular_name}_finding01-ADC_ROI.nii.gz": volumes["lesion_adc"],
        }
        for label, zone in enumerate(("pz", "tz"), start=1):
            mask = Volume((volumes["zones"].array == label).astype(np.uint8), GRID)
            files[f"Files/prostate/mask_{zone}/{irregular_name}_{zone}.nii.gz"] = mask
        if patient in dwi_patients:
            files[f"Extra/DWI/{name}.nii.gz"] = volumes["dwi"]
        for path, volume in files.items():
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            write_image(volume, root / path)
        rows.append(f"{name}_Finding1,{str(grade >= 2).upper()},{grade or 'No biopsy information'}")
    (root / GRADE_TABLE).write_text("\n".join(rows))
    return root
