"""Other projects' test cases, taken from their packages on demand: each is slow to load."""

import importlib
import warnings

import pytest
import torch


def _load(module):
    # The import freezes PyTorch's global flags. Leaving this context thaws them for other tests.
    with torch.backends.__allow_nonbracketed_mutation():
        return importlib.import_module(f"torch.testing._internal.{module}")


@pytest.fixture(scope="session")
def op_db():
    return {op.full_name: op for op in _load("common_methods_invocations").op_db}


@pytest.fixture(scope="session")
def module_db():
    return {info.name: info for info in _load("common_modules").module_db}


@pytest.fixture(scope="session")
def node_cases():
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings(action="ignore"):  # From the cases of other operators.
        return load_model_tests(kind="node")
