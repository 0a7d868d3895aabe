import os
import tarfile
from pathlib import Path

import pytest
from hypothesis import settings

from hypercombiner.data.phantom import make_phantom
from hypercombiner.inference.evidence import Evidence
from hypercombiner.io.images import write_image
from hypercombiner.models.network_models import load_models
from support.tiny_models import TINY_MODELS

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--fail-on-skip", action="store_true", help="fail any test that skips for a missing tool"
    )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return fail_skipped_report((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return fail_skipped_report((yield), collector.config)


def fail_skipped_report(report, config):
    """A GPU and the real scans cannot be installed, so their skips are only listed in the summary."""
    is_exempt = report.skipped and any(name in str(report.longrepr) for name in ("CUDA", "real scans"))
    if report.skipped and config.getoption("--fail-on-skip") and not is_exempt:
        report.outcome, report.longrepr = "failed", f"--fail-on-skip: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def real_data():
    """Return the directory of public scans."""
    if not os.environ.get("HYPERCOMBINER_TEST_DATA"):
        pytest.skip("needs real scans: set HYPERCOMBINER_TEST_DATA")
    return Path(os.environ["HYPERCOMBINER_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def unpack(real_data, tmp_path_factory):
    """Return a function that extracts `<name>.tar.xz` once. Tests must not modify the extracted files."""
    root = tmp_path_factory.mktemp("real")

    def extract_archive(name):
        if not (root / name).exists():
            with tarfile.open(real_data / f"{name}.tar.xz") as archive:
                archive.extractall(root / name, filter="data")
        return root / name

    return extract_archive


@pytest.fixture(scope="session")
def study(unpack):
    """Return a function from a PROSTATEx study's four digits to its DICOM directory."""
    return lambda number: unpack(f"studies/ProstateX-{number}") / f"ProstateX-{number}"


@pytest.fixture
def released_files(tmp_path):
    """Return a directory of files that release 0.3.0 wrote. fixtures/README.md lists them."""
    with tarfile.open(Path(__file__).parent / "fixtures/release-0.3.0.tar.xz") as archive:
        archive.extractall(tmp_path / "released", filter="data")
    return tmp_path / "released"


@pytest.fixture(scope="session")
def models():
    return load_models(TINY_MODELS, device="cpu")


@pytest.fixture(scope="session")
def phantom():
    return make_phantom()


@pytest.fixture(scope="session")
def phantom_evidence(phantom, models):
    return Evidence.gather(phantom.case, models)


@pytest.fixture(scope="session")
def phantom_files(phantom, tmp_path_factory):
    """Return a case directory with the simulated images and their ground-truth zones and lesions."""
    directory = tmp_path_factory.mktemp("phantom")
    for name, volume in {**phantom.case.images, "zones": phantom.zones, "lesion": phantom.lesions}.items():
        write_image(volume, directory / f"{name}.nii.gz")
    return directory
