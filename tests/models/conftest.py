import importlib

import pytest
import torch


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def library():
    """Imports a model library when a test needs it: together they take ten seconds."""
    importlib.import_module(".libraries", __package__)
    return importlib.import_module
