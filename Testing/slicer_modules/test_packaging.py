"""The files that the extension installs. Slicer's CMake macros are unavailable, so stubs replace them."""

import json
import pkgutil
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

import host
import hypercombiner
from support.cli import add_tiny_models

ROOT = Path(__file__).parents[2]
MODULES = [ROOT / "CombinerSeg", ROOT / "RuleExplorer"]
each_module = pytest.mark.parametrize("module", MODULES, ids=lambda module: module.name)
SLICER_CONFIG = """
set(Slicer_INSTALL_QTSCRIPTEDMODULES_LIB_DIR modules)
foreach(name Slicer_USE_FILE Slicer_EXTENSION_GENERATE_CONFIG Slicer_EXTENSION_CPACK)
  set(${name} ${CMAKE_CURRENT_LIST_DIR}/empty.cmake)
endforeach()
foreach(name HOMEPAGE CONTRIBUTORS DESCRIPTION ICONURL SCREENSHOTURLS DEPENDS)
  if(NOT EXTENSION_${name})
    message(FATAL_ERROR "EXTENSION_${name} is not set")
  endif()
endforeach()
function(slicerMacroBuildScriptedModule)
  cmake_parse_arguments(ARG "WITH_GENERIC_TESTS" "NAME" "SCRIPTS;RESOURCES" ${ARGN})
  foreach(file ${ARG_SCRIPTS} ${ARG_RESOURCES})
    get_filename_component(directory ${file} DIRECTORY)
    install(FILES ${file} DESTINATION modules/${directory})
  endforeach()
endfunction()
"""


def list_files(directory):
    paths = (path.relative_to(directory) for path in directory.rglob("*") if path.is_file())
    ignored = re.compile(r"__pycache__|\.egg-info|(^|/)\.|CMakeLists")
    return {path.as_posix() for path in paths if not ignored.search(path.as_posix())}


@each_module
def test_only_the_entry_file_lies_where_slicer_looks_for_modules(module):
    assert [path.name for path in module.glob("*.py")] == [f"{module.name}.py"]


def test_the_catalog_entry_agrees_with_cmake():
    entry, cmake = (
        json.loads((ROOT / "HyperCombiner.json").read_text()),
        (ROOT / "CMakeLists.txt").read_text(),
    )
    assert {"$schema", "category", "scm_url"} <= entry.keys()
    assert "project(HyperCombiner)" in cmake
    assert f'set(EXTENSION_DEPENDS "{";".join(entry["build_dependencies"])}")' in cmake


@pytest.mark.parametrize(
    "icon",
    ["Resources/Icons/HyperCombiner.png", *(f"{it.name}/Resources/Icons/{it.name}.png" for it in MODULES)],
)
def test_the_icons_are_square_pictures(icon):
    with Image.open(ROOT / icon) as image:
        assert (image.format, image.size) == ("PNG", (128, 128))


@pytest.fixture(scope="module")
def installed_modules(tmp_path_factory):
    """Configure and install the extension with CMake, and return its module directory."""
    if not (shutil.which("cmake") and shutil.which("c++")):
        pytest.skip("needs cmake and a C++ compiler")
    root = tmp_path_factory.mktemp("extension é")
    (root / "SlicerConfig.cmake").write_text(SLICER_CONFIG)
    (root / "empty.cmake").touch()
    subprocess.run(["cmake", "-S", ROOT, "-B", root / "build", f"-DSlicer_DIR={root}"], check=True)
    subprocess.run(["cmake", "--install", root / "build", "--prefix", root], check=True)
    assert not list(root.rglob("*.pyc"))  # Checked here, because the tests that run the modules write some.
    return root / "modules"


BOTH_MODULES = """
import json, sys
from pathlib import Path
import slicer, host, hypercombiner
from host.dicom import load_study

directory, study, output_directory = map(Path, sys.argv[1:])
assert Path(hypercombiner.__file__).is_relative_to(directory)
slicer.util.selectModule("CombinerSeg")
combiner = slicer.util.getModuleWidget("CombinerSeg").panel
load_study(study)
host.wait_until(lambda: combiner.logic.is_idle)
host.click_button(combiner.run.run_button)
host.wait_until(lambda: combiner.logic.is_idle, 300)
host.expect_dialog("getExistingDirectory", output_directory)
host.expect_dialog("openUrl", True)
host.click_button(combiner.lesions.export_dicom_button)
slicer.util.selectModule("RuleExplorer")
explorer = slicer.util.getModuleWidget("RuleExplorer").panel
host.wait_until(lambda: explorer.logic.is_idle, 600)
print(json.dumps([combiner.lesions.table.rowCount, explorer.rules.table.rowCount]))
assert not {"torch", "numba"} & sys.modules.keys()
host.reset_application()
sys.exit(0)
"""


@pytest.mark.bundled_weights
def test_the_installed_files_alone_load_both_modules_and_run_a_real_study(installed_modules, study, tmp_path):
    (script := tmp_path / "script.py").write_text(BOTH_MODULES)
    arguments = [installed_modules, study("0004"), tmp_path]
    process = host.run_script(
        script, arguments, module_paths=[installed_modules], main_window=True, pip_copy=False
    )
    assert process.returncode == 0, process.stderr
    lesion_count, rule_count = json.loads(process.stdout.splitlines()[-1])
    (export,) = tmp_path.glob("CombinerSeg-*")
    assert len(json.loads((export / "report.json").read_bytes())["lesions"]) == lesion_count > 0
    assert (export / "lesions.seg.dcm").exists()
    assert rule_count > 256


def test_ruleexplorer_can_be_the_first_file_that_slicer_runs(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import runpy, sys; runpy.run_path(sys.argv[1]); sys.exit(0)"
    )
    assert host.run_script(script, [ROOT / "RuleExplorer/RuleExplorer.py"], pip_copy=False).returncode == 0


def test_cmake_installs_every_file_and_no_other(installed_modules):
    expected = {"Resources/headless.py", "Resources/LICENSE"}.union(*map(list_files, MODULES))
    assert list_files(installed_modules) == expected


def test_the_installed_headless_script_runs(installed_modules, tmp_path):
    script, arguments = (
        installed_modules / "Resources/headless.py",
        add_tiny_models("demo", "--out", tmp_path),
    )
    process = host.run_script(script, arguments, module_paths=[installed_modules], pip_copy=False)
    assert process.returncode == 0, process.stderr
    assert (tmp_path / "report.html").exists()


def test_every_engine_module_imports_on_slicers_python():
    names = [module.name for module in pkgutil.walk_packages(hypercombiner.__path__, "hypercombiner.")]
    names = [name for name in names if not re.search(r"__main__|\.cluster", name)]  # Slicer has no Dask.
    assert sys.version_info[:2] == (3, 12)
    subprocess.run([sys.executable, "-c", f"import {', '.join(names)}"], check=True)
