"""The host rejects what PythonQt and CTK reject, and behaves as Slicer's own classes do."""

import gc
import shutil
import subprocess
from functools import partial

import ctk
import numpy as np
import pytest
import qt
import slicer
import vtk

import host

VOLUME = "vtkMRMLScalarVolumeNode"


def add_volume(name, class_name=VOLUME):
    return slicer.mrmlScene.AddNewNodeByClass(class_name, name)


def create_selector(**properties):
    selector = slicer.qMRMLNodeComboBox()
    selector.nodeTypes = [VOLUME]
    for name, value in properties.items():
        setattr(selector, name, value)
    assert not selector.enabled
    selector.setMRMLScene(slicer.mrmlScene)
    return selector


@pytest.mark.parametrize(
    ("widget", "name", "value"),
    [
        (qt.QLabel, "text", ""),
        (qt.QSpinBox, "value", 0),
        (qt.QComboBox, "count", 0),
        (qt.QComboBox, "currentData", None),
        (qt.QTableWidget, "rowCount", 0),
    ],
)
def test_a_property_is_an_attribute_and_not_a_getter(widget, name, value):
    assert getattr(widget(), name) == value
    with pytest.raises(TypeError, match="not callable"):
        getattr(widget(), name)()


def test_assigning_a_property_reaches_qt():
    edit, received = qt.QLineEdit(), []
    edit.textChanged.connect(lambda text: received.append(text))
    edit.text = "b"
    assert (received, edit.property("text")) == (["b"], "b")


def test_other_getters_and_setters_are_methods():
    box, item = qt.QCheckBox("a"), qt.QTableWidgetItem("b")
    box.setChecked(True)
    assert (box.isChecked(), box.checked, item.text()) == (True, True, "b")


@pytest.mark.parametrize("name", ["custom", "setText", "hasSelectedText", "linkActivated"])
def test_only_a_writable_property_can_be_assigned(name):
    with pytest.raises(AttributeError):
        setattr(qt.QLabel(), name, True)


def test_a_python_subclass_may_have_attributes():
    class CustomLabel(qt.QLabel):
        pass

    label = CustomLabel("a")
    label.custom, label.text = 1, "b"
    assert (label.custom, label.property("text")) == (1, "b")


def test_keywords_are_rejected():
    with pytest.raises(ValueError, match="keyword"):
        qt.QLabel(parent=qt.QWidget())
    with pytest.raises(ValueError, match="keyword"):
        qt.QVBoxLayout().addStretch(stretch=1)


def test_a_signal_can_be_named_by_its_signature_but_not_misspelt():
    button, received = qt.QPushButton(), []

    def record_arguments(*arguments):
        received.append(arguments)

    assert button.connect("clicked()", record_arguments)
    assert button.connect("clicked(bool)", record_arguments)
    button.click()
    assert sorted(received) == [(), (False,)]
    assert button.disconnect("clicked(bool)", record_arguments)
    button.click()
    assert received[2:] == [()]
    with pytest.raises(ValueError, match="no signal"):
        button.connect("clicked(int)", record_arguments)


def test_a_signal_has_no_subscript():
    with pytest.raises(TypeError):
        qt.QSpinBox().valueChanged[int]


@pytest.mark.parametrize("slot", [partial(lambda name: name, "a"), lambda name="a": name, lambda a, b: a])
def test_a_slot_that_pythonqt_would_miscall_is_rejected(slot):
    with pytest.raises(TypeError):
        qt.QPushButton().clicked.connect(slot)


def test_a_finished_process_gives_one_value():
    process, received = qt.QProcess(), []
    process.finished.connect(lambda *values: received.append(values))
    process.start(shutil.which("PythonSlicer"), ["-c", "raise SystemExit(3)"])
    host.wait_until(lambda: received)
    assert received == [(3,)]


@pytest.mark.parametrize(
    ("widget", "name", "value"),
    [
        (qt.QLabel, "text", None),
        (qt.QLineEdit, "text", None),
        (qt.QLabel, "text", 3),
        (qt.QSpinBox, "value", 0.7),
        (qt.QSpinBox, "value", np.int64(1)),
        (qt.QCheckBox, "checked", np.True_),
        (qt.QWidget, "enabled", []),
        (ctk.ctkSliderWidget, "value", np.float32(1)),
    ],
)
def test_values_that_pythonqt_would_corrupt_are_rejected(widget, name, value):
    with pytest.raises(AttributeError, match=name):
        setattr(widget(), name, value)
    with pytest.raises(ValueError, match=name.capitalize()):
        getattr(widget(), f"set{name.capitalize()}")(value)


def test_a_misspelt_property_is_rejected():
    with pytest.raises(AttributeError, match="txet"):
        qt.QLabel().setProperty("txet", "a")


def test_enums_are_integers():
    item, label = qt.QTableWidgetItem(), qt.QLabel()
    item.setCheckState(2)
    item.setFlags(qt.Qt.ItemIsEnabled | qt.Qt.ItemIsUserCheckable)
    item.setBackground(qt.QBrush(qt.QColor(qt.Qt.red)))
    label.alignment = qt.Qt.AlignTop
    assert (item.checkState(), qt.Qt.Checked, item.flags(), label.alignment) == (2, 2, 48, 32)
    assert item.background().color().name() == "#ff0000"


def test_an_empty_layout_is_false():
    layout = qt.QVBoxLayout()
    assert not layout
    layout.addStretch(1)
    assert layout


def test_a_list_comes_back_as_a_tuple():
    box = qt.QComboBox()
    box.addItem("a", [1, 2])
    assert box.itemData(0) == (1, 2)


def test_collecting_a_parentless_widget_destroys_its_children():
    parent = qt.QWidget()
    label = qt.QLabel("a", parent)
    del parent
    gc.collect()
    with pytest.raises(RuntimeError, match="deleted"):
        label.setText("b")


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (qt.QCheckBox, "checkStateChanged"),
        (qt.QFormLayout, "setRowVisible"),
        (lambda: qt.QColor, "fromString"),
        (ctk.ctkSliderWidget, "setRange"),
        (ctk.ctkSliderWidget, "setMinimum"),
        (ctk.ctkSliderWidget, "slider"),
        (ctk.ctkSliderWidget, "sliderReleased"),
        (ctk.ctkCollapsibleButton, "setCollapsed"),
        (slicer.qMRMLNodeComboBox, "setNodeTypes"),
        (lambda: slicer, "getNode"),
        (lambda: slicer.util, "LazyImport"),
    ],
)
def test_members_that_slicer_lacks_are_absent(owner, name):
    assert not hasattr(owner(), name)


def test_a_slider_clamps_without_rounding_and_rounds_its_range():
    slider, received = ctk.ctkSliderWidget(), []
    slider.valueChanged.connect(lambda value: received.append(value))
    slider.value = -1
    slider.value = 0.123456
    slider.value = 1000
    slider.maximum = 1.004
    assert received == [0.123456, 99.99, 1.0]


@pytest.mark.parametrize(("tracking", "expected"), [(True, [(1, True), (2, True)]), (False, [(2, False)])])
def test_a_drag_holds_the_mouse_down(tracking, expected):
    slider, received = ctk.ctkSliderWidget(), []
    slider.tracking = tracking
    slider.valueChanged.connect(lambda value: received.append((value, bool(qt.QApplication.mouseButtons()))))
    host.drag_slider(slider, [1.2, 2])
    assert received == expected


def test_user_actions_reject_a_disabled_or_hidden_widget():
    parent = qt.QWidget()
    button = qt.QPushButton("a", parent)
    button.visible = False
    with pytest.raises(AssertionError, match="hidden"):
        host.click_button(button)
    parent.enabled = False
    with pytest.raises(AssertionError, match="disabled"):
        host.click_button(button)


def test_a_click_on_a_cell_checks_it():
    table, item, received = qt.QTableWidget(1, 2), qt.QTableWidgetItem(), []
    item.setCheckState(qt.Qt.Unchecked)
    table.setItem(0, 1, item)
    table.itemChanged.connect(lambda changed: received.append(changed.checkState()))
    table.cellClicked.connect(lambda row, column: received.append((row, column)))
    host.click_cell(table, 0, 1)
    assert received == [qt.Qt.Checked, (0, 1)]


def test_a_selector_selects_a_node_automatically_unless_none_is_allowed():
    without_none, with_none = create_selector(), create_selector(noneEnabled=True)
    first, _ = add_volume("first"), add_volume("second")
    assert (without_none.currentNode(), with_none.currentNode()) == (first, None)


def test_a_selector_filters_by_class():
    add_volume("labels", "vtkMRMLLabelMapVolumeNode")
    assert (create_selector().nodeCount(), create_selector(showChildNodeTypes=False).nodeCount()) == (1, 0)


def test_a_selector_moves_to_a_neighbour_when_its_node_is_removed():
    first, second = add_volume("first"), add_volume("second")
    selector, changes, activations = create_selector(noneEnabled=True), [], []
    selector.currentNodeChanged.connect(lambda node: changes.append(node))
    selector.nodeActivated.connect(lambda node: activations.append(node))
    host.select_item(selector, first)
    slicer.mrmlScene.RemoveNode(first)
    host.close_scene()
    assert (changes, activations) == ([first, second, None], [first])


def test_a_scene_reopens_and_an_import_clears_a_selector(tmp_path):
    selector = create_selector(noneEnabled=True)
    volume = slicer.util.addVolumeFromArray(np.arange(8.0).reshape(2, 2, 2), name="kept")
    selector.setCurrentNode(volume)
    host.save_scene(tmp_path / "scene.mrb")
    host.open_scene(tmp_path / "scene.mrb", clear=False)
    assert (selector.nodeCount(), selector.currentNode()) == (2, None)
    host.close_scene()
    assert selector.nodeCount() == 0
    host.open_scene(tmp_path / "scene.mrb")
    assert slicer.util.arrayFromVolume(selector.nodeFromIndex(0)).sum() == 28


def test_exceptions_in_slots_timers_and_observers_are_logged_errors():
    button, node = qt.QPushButton(), vtk.vtkObject()
    button.clicked.connect(lambda: 1 / 0)
    with pytest.raises(AssertionError, match="ZeroDivisionError"):
        host.click_button(button)
    qt.QTimer.singleShot(0, lambda: [][0])
    with pytest.raises(AssertionError, match="IndexError"):
        host.wait_until(lambda: False)
    node.AddObserver("ModifiedEvent", lambda *_: {}["key"])
    node.Modified()
    assert "KeyError" in host.error_log.take_errors()[0]


def test_vtk_errors_and_qt_warnings_are_logged_errors():
    vtk.vtkTransform().SetInverse(vtk.vtkGeneralTransform())
    widget = qt.QWidget()
    qt.QVBoxLayout(widget), qt.QVBoxLayout(widget)
    from_vtk, from_qt = host.error_log.take_errors()
    assert "SetInverse" in from_vtk
    assert "already has a layout" in from_qt


def test_dialogs_are_answered_in_order_and_must_be_expected():
    host.expect_dialog("confirmYesNoDisplay", False)
    host.expect_dialog("getSaveFileName", "rule.json")
    assert slicer.util.confirmYesNoDisplay("Sure?", windowTitle="Title") is False
    assert qt.QFileDialog.getSaveFileName(None, "Save") == "rule.json"
    assert [dialog.text for dialog in host.dialogs.shown] == ["Sure?", "Save"]
    with pytest.raises(AssertionError, match="unexpected errorDisplay"), slicer.util.tryWithErrorDisplay():
        raise ValueError("oops")
    assert host.error_log.take_errors() == ["unexpected errorDisplay: oops"]
    host.expect_dialog("openUrl")
    with pytest.raises(AssertionError, match="never shown"):
        host.reset_application()


def test_a_custom_layout_creates_a_view_that_draws_all_its_layers(opengl):
    manager = slicer.app.layoutManager()
    axial = '<property name="orientation" action="default">Axial</property>'
    view = f'<view class="vtkMRMLSliceNode" singletontag="Mine">{axial}</view>'
    description = f'<layout type="horizontal"><item>{view}</item></layout>'
    manager.layoutLogic().GetLayoutNode().AddLayoutDescription(901, description)
    manager.setLayout(901)
    assert (manager.layout, "Mine" in manager.sliceViewNames()) == (901, True)

    front, right = np.zeros((2, 3, 20, 20), np.uint8)
    front[:, 10:], right[:, :, 10:] = 1, 1
    background, foreground = (slicer.util.addVolumeFromArray(array) for array in (front, 1 - front))
    for volume in (background, foreground):
        volume.GetDisplayNode().AutoWindowLevelOff()
        volume.GetDisplayNode().SetWindowLevelMinMax(0, 1)
    segmentation = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLSegmentationNode")
    segmentation.CreateDefaultDisplayNodes()
    segmentation.GetDisplayNode().SetOpacity2DFill(1)
    segment = segmentation.GetSegmentation().AddEmptySegment("", "right", [1, 0, 0])
    slicer.util.updateSegmentBinaryLabelmapFromArray(right, segmentation, segment, background)
    slicer.util.setSliceViewerLayers(background, foreground, foregroundOpacity=0.25, fit=True)

    image = host.render_slice("Mine", (200, 200)).astype(int)
    assert image[50, 50] == pytest.approx([255, 0, 0], abs=2)
    assert image[50, 150] == pytest.approx([191] * 3, abs=2)
    assert image[150, 150] == pytest.approx([64] * 3, abs=2)


def test_a_module_is_set_up_entered_left_and_cleaned_up(tmp_path):
    (tmp_path / "Tiny.py").write_text(
        "from slicer.ScriptedLoadableModule import *\n"
        "class Tiny(ScriptedLoadableModule): pass\n"
        "class TinyWidget(ScriptedLoadableModuleWidget):\n"
        "    log = []\n"
        + "".join(
            f"    def {n}(self): self.log.append('{n}')\n" for n in ("setup", "enter", "exit", "cleanup")
        )
    )
    _, widget = host.load_module(tmp_path, "Tiny")
    assert slicer.util.getModuleWidget("Tiny") is widget
    assert host.grab_widget(widget.parent).width > 0
    host.reset_application()
    assert widget.log == ["setup", "enter", "exit", "cleanup"]


def test_python_slicer_is_a_launcher_that_passes_stdin_on():
    code = "import os; print(input(), os.getppid())"
    with subprocess.Popen(["PythonSlicer", "-c", code], stdin=-1, stdout=-1, text=True) as launcher:
        assert launcher.communicate("hello\n")[0].split() == ["hello", str(launcher.pid)]


@pytest.mark.parametrize(
    ("code", "expected_error"),
    [("pass", "keep running"), ("import slicer; slicer.util.infoDisplay('a')", "unexpected infoDisplay")],
)
def test_a_script_that_would_hang_slicer_fails(tmp_path, code, expected_error):
    (tmp_path / "script.py").write_text(code)
    with pytest.raises(AssertionError, match=expected_error):
        host.run_script(tmp_path / "script.py")


def test_a_script_can_run_without_the_pip_copy(tmp_path):
    (tmp_path / "script.py").write_text(
        "import importlib.util, subprocess, sys, slicer\n"
        "child = subprocess.run([sys.executable, '-c', 'import hypercombiner'])\n"
        "print(sys.argv[1:], importlib.util.find_spec('hypercombiner'), child.returncode, end=' ')\n"
        "print(slicer.util.mainWindow(), slicer.app.layoutManager())\n"
        "sys.exit(7)\n"
    )
    process = host.run_script(tmp_path / "script.py", ["a"], pip_copy=False)
    assert (process.returncode, process.stdout) == (7, "['a'] None 1 None None\n")
