"""Drive the RuleExplorer panel through its widgets in the test host."""

from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

import host
from hypercombiner.data.modalities import MRI
from hypercombiner.data.volume import Grid, Volume
from hypercombiner.io.images import read_image
from support.combinerseg_panel import add_volume, wait_until_idle
from support.planted_rules import write_planted_cohort

MODULE_DIRECTORY = Path(__file__).parents[2] / "RuleExplorer"


def write_planted_case(directory):
    """Return the directory of a small simulated case, with four foci on which the images disagree."""
    return write_planted_cohort(directory, lambda t2w, dwi, adc: adc, 1) / "case-000"


def add_case(combiner, directory, images=MRI, tilt_degrees=0, parent=None):
    """Make the images and zones CombinerSeg's inputs. A tilted case is also stored left-handed."""
    nodes, tilt = {}, np.eye(4)
    tilt[:3, :3] = Rotation.from_euler("x", tilt_degrees, degrees=True).as_matrix()
    for name in (*images, "zones"):
        volume = read_image(directory / f"{name}.nii.gz")
        if tilt_degrees:
            mirror = np.diag([1.0, 1, -1, 1])
            mirror[2, 3] = volume.grid.shape[2] - 1
            grid = Grid(volume.grid.shape, tilt @ volume.grid.affine @ mirror)
            volume = Volume(volume.array[..., ::-1], grid)
        nodes[name] = add_volume(name, volume)
        nodes[name].SetAndObserveTransformNodeID(parent and parent.GetID())
    wait_until_idle(combiner)
    host.select_item(combiner.inputs.selectors["zones"], nodes["zones"])


def open_explorer():
    """Open the module, after CombinerSeg, and return its panel."""
    panel = host.load_module(MODULE_DIRECTORY, "RuleExplorer")[1].panel
    wait_until_explorer_idle(panel)
    return panel


def wait_until_explorer_idle(panel):
    host.wait_until(lambda: panel.logic.is_idle, timeout=600)


def get_column_titles(table):
    return [table.horizontalHeaderItem(column).text().strip(" ▲▼") for column in range(table.columnCount)]


def get_column_cells(table, title):
    column = get_column_titles(table).index(title)
    return [table.item(row, column).text() for row in range(table.rowCount)]


def get_rule_cells(panel, name):
    """Return the cells of the rule's row, by column title."""
    table = panel.rules.table
    row = get_column_cells(table, "Rule").index(name)
    return {title: table.item(row, column).text() for column, title in enumerate(get_column_titles(table))}


def sort_by_column(panel, title):
    host.click_header(panel.rules.table, get_column_titles(panel.rules.table).index(title))


def click_rule(panel, name):
    host.click_cell(panel.rules.table, get_column_cells(panel.rules.table, "Rule").index(name), 0)
    wait_until_explorer_idle(panel)


def annotate_lesion(panel, row, button):
    """Select a lesion of the current rule, and click one of the two annotation buttons."""
    host.click_cell(panel.uncertainty.table, row, 0)
    host.click_button(button)
    wait_until_explorer_idle(panel)


def open_results(panel, directory):
    host.expect_dialog("getExistingDirectory", directory)
    host.click_button(panel.cohort.open_button)
    wait_until_explorer_idle(panel)
