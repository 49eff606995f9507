import fcntl
import os

import pytest

from anynorm._cli import main
from anynorm._export.interface import functions

from .library import Library, link_runner

GROUP_NORM = functions(["group"], ["float32"], [None])


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """Group norm alone has every sweep. The processes of one run share a single export of it."""
    base = tmp_path_factory.getbasetemp()
    base = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    with (base / "export.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (base / "export").exists():
            main(["export", "-o", str(base / "export"), "--norm", "group"])
            link_runner(base / "export", GROUP_NORM)
    return base / "export"


@pytest.fixture
def library(exported):
    with Library(GROUP_NORM, exported / "runner") as running:
        yield running
