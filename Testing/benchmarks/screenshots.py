"""Render the manual's screenshots in the test host: `screenshots.py COHORT OUT`. It needs slicer-core."""
# ruff: noqa: E402

import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

sys.path[:1] = [str(Path(__file__).parents[2] / name) for name in ("Testing", "CombinerSeg", "RuleExplorer")]
import host

host.start_application()
import slicer

from host.dicom import load_study
from support.combinerseg_panel import open_panel, run_inference, wait_until_idle
from support.rule_explorer_panel import open_explorer, wait_until_explorer_idle

SIZE = 400
STUDY = "ProstateX-0000"


def add_ground_truth(path):
    """Load a lesion mask as a segmentation with a green outline."""
    labels = slicer.modules.volumes.logic().AddArchetypeVolume(str(path), "truth", 1)
    node = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLSegmentationNode")
    node.CreateDefaultDisplayNodes()
    slicer.vtkSlicerSegmentationsModuleLogic.ImportLabelmapToSegmentationNode(labels, node)
    slicer.mrmlScene.RemoveNode(labels)
    node.GetSegmentation().GetNthSegment(0).SetColor(0.1, 1, 0.3)
    node.GetDisplayNode().SetVisibility2DFill(False)
    node.GetDisplayNode().SetSliceIntersectionThickness(2)
    return node


def render_view(name, title=None):
    image = Image.fromarray(host.render_slice(f"CombinerSeg{name}", SIZE))
    draw = ImageDraw.Draw(image)
    for position, text in [((8, 6), title or name), ((8, SIZE / 2), "R"), ((SIZE - 18, SIZE / 2), "L")]:
        draw.text(position, text, "white", font_size=16, stroke_width=2, stroke_fill="black")
    return np.asarray(image)


def grab_sections(*sections):
    host.run_event_loop(0.5)  # Let Qt lay out the widgets.
    return np.vstack([host.grab_widget(section.widget) for section in sections])


def concatenate_horizontally(*images):
    """Join top-aligned images on a white background."""
    height = max(len(image) for image in images)
    margins = [((0, height - len(image)), (0, 12), (0, 0)) for image in images]
    padded = [np.pad(*pair, constant_values=255) for pair in zip(images, margins, strict=True)]
    return np.hstack(padded)[:, :-12]


def main(cohort, output_directory):
    def save_image(name, image):
        Image.fromarray(image).save(output_directory / f"{name}.png", optimize=True)

    panel = open_panel(bundled_weights=True)
    load_study(cohort / STUDY)
    run_inference(panel)
    save_image("run", grab_sections(panel.inputs, panel.run, panel.alignment))
    save_image("rule", grab_sections(panel.rule))
    ground_truth = add_ground_truth(cohort / STUDY / "lesion.nii.gz")
    wait_until_idle(panel)
    host.click_cell(panel.lesions.table, 0, 0)
    host.move_cursor(np.multiply(panel.logic.results.reported_result.scoring_points[0], (-1, -1, 1)))
    save_image("views", np.hstack([render_view(name) for name in ("T2W", "DWI", "ADC")]))
    save_image("lesions", grab_sections(panel.lesions, panel.display))

    explorer = open_explorer()
    host.select_item(explorer.annotations.selectors[explorer.logic.lesions], ground_truth)
    host.click_button(explorer.uncertainty.overlay_box)
    host.click_cell(explorer.uncertainty.table, 0, 0)
    wait_until_explorer_idle(explorer)
    left_column = grab_sections(explorer.summary, explorer.uncertainty, explorer.annotations)
    save_image(
        "explorer", concatenate_horizontally(left_column, grab_sections(explorer.rules), render_view("T2W"))
    )
    host.reset_application()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
