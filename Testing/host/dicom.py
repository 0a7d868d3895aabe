"""Load DICOM into the scene as Slicer's browser does, and provide a strict `slicer.dicomDatabase`.

It follows Slicer's DICOMPlugin.py and DICOMScalarVolumePlugin.py, MultiVolumeImporterPlugin.py, the PET
extension's DICOMRWVMPlugin.py and CTK's ctkDICOMDatabase.h. Slicer's own reader reads the pixels.
"""

import shutil
import tempfile
from collections import defaultdict

import numpy as np
import pydicom
import slicer
import vtk
from pydicom.misc import is_dicom
from pydicom.multival import MultiValue

_B_VALUE_TAGS = {"Siemens.B-value": "0019,100c", "Standard.B-value": "0018,9087"}


class Database:
    """A stand-in for ctkDICOMDatabase. It takes and returns strings, and an empty one for a missing key."""

    __slots__ = ("_files", "_series")

    def __init__(self):
        self._files, self._series = {}, defaultdict(dict)

    @property
    def isOpen(self):
        return True

    def fileForInstance(self, uid, /):
        if not isinstance(uid, str):
            raise TypeError(f"a UID must be a string, not {uid!r}")
        return self._files.get(uid, "")

    def seriesForStudy(self, uid, /):
        return tuple(series for study, series in self._series if study == uid)

    def filesForSeries(self, uid, /):
        return tuple(path for (_, series), paths in self._series.items() if series == uid for path in paths)

    def _add_file(self, path, dataset):
        self._files[str(dataset.SOPInstanceUID)] = str(path)
        self._series[str(dataset.StudyInstanceUID), str(dataset.SeriesInstanceUID)][str(path)] = None


class Indexer:
    """A stand-in for ctkDICOMIndexer."""

    __slots__ = ()

    def addListOfFiles(self, database, files, copy, /):
        if not (isinstance(database, Database) and isinstance(files, list) and isinstance(copy, bool)):
            raise TypeError("addListOfFiles takes a database, a list of paths and a bool")
        for file in files:
            if not isinstance(file, str):
                raise TypeError(f"a path must be a string, not {file!r}")
            stored_path = shutil.copy(file, tempfile.mkdtemp(dir=slicer.app.temporaryPath)) if copy else file
            database._add_file(stored_path, pydicom.dcmread(stored_path, stop_before_pixels=True))

    def waitForImportFinished(self):
        """Do nothing: the import is synchronous by default."""


def reset_database():
    """Empty the database, as on a machine that never imported the files."""
    slicer.dicomDatabase = Database()


def import_directory(directory):
    """Add the files to the database without loading them, and return each series' datasets."""
    if not isinstance(getattr(slicer, "dicomDatabase", None), Database):
        reset_database()
    series = defaultdict(list)
    for path in sorted(path for path in directory.rglob("*") if path.is_file() and is_dicom(path)):
        if "Rows" in (dataset := pydicom.dcmread(path, stop_before_pixels=True)):
            slicer.dicomDatabase._add_file(path, dataset)
            series[dataset.get("SeriesNumber") or 0, dataset.SeriesInstanceUID].append(dataset)
    return series


def load_study(directory, *, frames="b-value"):
    """Import a directory, load every series, and return the volume nodes in series order.

    Slicer offers several ways to load a series whose positions repeat. `frames` picks a sequence by
    `b-value`, a sequence by `time`, or one `stacked` volume.
    """
    series = import_directory(directory)
    return [_load_series(series[key], frames) for key in sorted(series)]


def convert_to_suv(node, factor, code="{SUVbw}g/ml"):
    """Convert a PET node as the PET extension does, which also names it after the patient."""
    slicer.util.updateVolumeFromArray(node, slicer.util.arrayFromVolume(node) * np.float32(factor))
    node.SetVoxelValueUnits(_create_coded_entry(code, "Standardized Uptake Value"))
    node.SetAttribute("DICOM.RWV.instanceUID", "1.2.3.4")
    file = slicer.dicomDatabase.fileForInstance(node.GetAttribute("DICOM.instanceUIDs").split()[0])
    name = pydicom.dcmread(file, stop_before_pixels=True).PatientName
    node.SetName(f"{name}_Standardized_Uptake_Value")
    return node


def _load_series(files, frames):
    if frames != "stacked" and len({_get_tag_text(file, "0020,0032") for file in files}) < len(files):
        for tag_name, tag in _B_VALUE_TAGS.items():
            groups = defaultdict(list)
            for file in files:
                groups[_get_tag_text(file, tag)].append(file)
            if "" not in groups and len(groups) > 1 and len({len(group) for group in groups.values()}) == 1:
                labelled = {float(b_value): group for b_value, group in groups.items()}
                if frames == "time":  # the highest b-value need not come last
                    labelled = {1000.0 * n: labelled[b] for n, b in enumerate(sorted(labelled, reverse=True))}
                return _load_sequence(files, labelled, "AcquisitionTime" if frames == "time" else tag_name)
    return _load_scalar(files)


def _load_scalar(files):
    orientation = np.reshape(files[0].ImageOrientationPatient, (2, 3)).astype(float)
    files = sorted(files, key=lambda file: np.cross(*orientation) @ _get_position(file))
    reader = slicer.vtkITKArchetypeImageSeriesScalarReader()
    reader.SetArchetype(str(files[0].filename))
    for file in files:
        reader.AddFileName(str(file.filename))
    reader.SetSingleFile(0)
    reader.SetOutputScalarTypeToNative()
    reader.SetDesiredCoordinateOrientationToNative()
    reader.SetUseNativeOriginOn()
    reader.SetDICOMImageIOApproachToGDCM()
    reader.Update()
    image = vtk.vtkImageData()
    image.DeepCopy(reader.GetOutput())
    image.SetSpacing(1, 1, 1)
    image.SetOrigin(0, 0, 0)
    name = f"{files[0].SeriesNumber}: {files[0].get('SeriesDescription') or 'Unnamed Series'}"
    node = _add_node("vtkMRMLScalarVolumeNode", name)
    node.SetAndObserveImageData(image)
    node.SetRASToIJKMatrix(reader.GetRasToIjkMatrix())
    node.CreateDefaultDisplayNodes()
    _add_to_hierarchy(node, files)
    node.SetAttribute("DICOM.instanceUIDs", _join_uids(files))
    if files[0].Modality == "MR":
        node.SetVoxelValueUnits(_create_coded_entry("1", "no units"))
    _add_acquisition_transform(node, files)
    return node


def _add_acquisition_transform(node, files):
    """Add a grid transform that moves each slice to its true position, by a vector at each corner."""
    columns, rows, count = node.GetImageData().GetDimensions()
    matrix = vtk.vtkMatrix4x4()
    node.GetIJKToRASMatrix(matrix)
    positions = np.array([matrix.MultiplyPoint((0, 0, k, 1))[:3] for k in range(count)])
    if count != len(files):
        return
    errors = np.array([_get_position(file) * (-1, -1, 1) for file in files]) - positions
    if np.abs(errors).max() <= 1e-3:
        return
    field = vtk.vtkImageData()
    field.SetDimensions(2, 2, count)
    field.SetOrigin(node.GetOrigin())
    field.SetSpacing(np.multiply(node.GetSpacing(), (columns, rows, 1)))
    field.AllocateScalars(vtk.VTK_DOUBLE, 3)
    warp, directions = slicer.vtkOrientedGridTransform(), vtk.vtkMatrix4x4()
    node.GetIJKToRASDirectionMatrix(directions)
    warp.SetGridDirectionMatrix(directions)
    warp.SetDisplacementGridData(field)
    transform = _add_node("vtkMRMLGridTransformNode", f"{node.GetName()} acquisition transform")
    transform.SetAndObserveTransformToParent(warp)
    slicer.util.arrayFromGridTransform(transform)[:] = errors[:, None, None]
    node.SetAndObserveTransformNodeID(transform.GetID())


def _load_sequence(files, groups, tag_name):
    scene, first = slicer.mrmlScene, files[0]
    name = f"{first.SeriesNumber}: MR {first.get('SeriesDescription', '')}"
    name += f" - {len(groups)} frames Volume Sequence by {tag_name}"
    sequence = _add_node("vtkMRMLSequenceNode", name)
    sequence.SetIndexName("")
    sequence.SetIndexUnit("")
    sequence.SetAttribute("MultiVolume.FrameLabels", ",".join(map(str, sorted(groups))))
    sequence.SetAttribute("MultiVolume.FrameIdentifyingDICOMTagName", tag_name)
    sequence.SetAttribute("MultiVolume.NumberOfFrames", str(len(groups)))
    for index, value in enumerate(sorted(groups)):
        frame = _load_scalar(groups[value])
        if (transform := frame.GetParentTransformNode()) is not None:
            frame.HardenTransform()
            scene.RemoveNode(transform)
        sequence.SetDataNodeAtValue(slicer.vtkMRMLScalarVolumeNode(), str(index))
        sequence.UpdateDataNodeAtValue(frame, str(index), True)
        scene.RemoveNode(frame.GetDisplayNode())
        scene.RemoveNode(frame)
    browser = _add_node("vtkMRMLSequenceBrowserNode", f"{name} browser")
    browser.SetAndObserveMasterSequenceNodeID(sequence.GetID())
    browser.SetSaveChanges(sequence, True)
    browser.SetOverwriteProxyName(sequence, True)
    proxy = browser.GetProxyNode(sequence)
    _add_to_hierarchy(proxy, files)
    return proxy


def _add_to_hierarchy(node, files):
    hierarchy, first = slicer.mrmlScene.GetSubjectHierarchyNode(), files[0]
    item = hierarchy.CreateItem(hierarchy.GetSceneItemID(), node)
    study_uid, series_uid = str(first.StudyInstanceUID), str(first.SeriesInstanceUID)
    patient_id = first.get("PatientID") or f"Patient-{study_uid}"
    hierarchy.SetItemUID(item, "DICOM", series_uid)
    hierarchy.SetItemUID(item, "DICOMInstanceUID", _join_uids(files))
    hierarchy.SetItemAttribute(item, "DICOM.Modality", first.Modality)
    hierarchy.SetItemAttribute(item, "DICOM.SeriesNumber", str(first.SeriesNumber))
    new_patient = not hierarchy.GetItemByUID("DICOM", patient_id)
    logic = slicer.vtkSlicerSubjectHierarchyModuleLogic
    logic.InsertDicomSeriesInHierarchy(hierarchy, patient_id, study_uid, series_uid)
    patient, study = (hierarchy.GetItemByUID("DICOM", uid) for uid in (patient_id, study_uid))
    if new_patient:
        hierarchy.SetItemAttribute(patient, "DICOM.PatientName", str(first.get("PatientName") or "No name"))
        hierarchy.SetItemAttribute(patient, "DICOM.PatientID", patient_id)
    hierarchy.SetItemAttribute(study, "DICOM.StudyDate", first.get("StudyDate") or "")
    hierarchy.SetItemAttribute(study, "StudyInstanceUID", study_uid)  # the plugin gives this one no prefix


def _add_node(class_name, name):
    return slicer.mrmlScene.AddNewNodeByClass(class_name, slicer.mrmlScene.GenerateUniqueName(name))


def _create_coded_entry(value, meaning):
    entry = slicer.vtkCodedEntry()
    entry.SetValueSchemeMeaning(value, "UCUM", meaning)
    return entry


def _get_position(file):
    return np.array(file.ImagePositionPatient, float)


def _join_uids(files):
    return " ".join(file.SOPInstanceUID for file in files)


def _get_tag_text(dataset, tag):
    element = dataset.get(int(tag.replace(",", ""), 16))
    value = "" if element is None or element.value is None else element.value
    if isinstance(value, bytes):
        return value.decode("latin-1").strip("\0 ")
    return "\\".join(map(str, value)) if isinstance(value, MultiValue) else str(value)
