import sys

import pytest

import host

# A CUDA build of torch imports Triton for training, and Triton's LLVM crashes beside software OpenGL's.
sys.modules["triton"] = None
host.start_application()  # This must precede any import of `qt`.

from host.dicom import reset_database  # noqa: E402
from support.scene_nodes import load_series, mri, reopen_scene  # noqa: E402, F401


def pytest_collection_modifyitems(items):
    """Run test_calls.py last, because it checks the calls that all other tests have recorded."""
    items.sort(key=lambda item: item.path.name == "test_calls.py")


@pytest.fixture(autouse=True)
def clean_application():
    reset_database()
    yield
    host.reset_application()


@pytest.fixture
def opengl():
    if not host.has_opengl():
        pytest.skip("needs OpenGL: on Debian, install libegl1, libegl-mesa0 and libgl1-mesa-dri")
