"""Fixtures that every test gets, so that it finds the process as a new one would be.

Compiled kernels and cached calls stay, since they take long to make. A test that depends on
those asks for `fresh_calls`.
"""

import sys

import pytest
import torch

from anynorm._torch.convert import adapters
from anynorm._torch.masks import blocks

__all__ = ["empty_registry", "fresh_dynamo", "masked_is_unused", "seeded"]


@pytest.fixture(autouse=True)
def seeded():
    # Seeding devices that are not there takes longer than most tests do.
    (torch if torch.cuda.is_available() else torch.default_generator).manual_seed(0)


@pytest.fixture(autouse=True)
def fresh_dynamo():
    """Dynamo remembers a function's graphs and sizes, and gives up on it after eight graphs."""
    frames = sys.modules.get("torch._dynamo.convert_frame")  # Importing it takes seconds.
    if frames and (frames.FRAME_COUNTER or frames.input_codes.seen):
        torch.compiler.reset()


@pytest.fixture(autouse=True)
def empty_registry(monkeypatch):
    monkeypatch.setattr(adapters, "_REGISTERED", {})
    monkeypatch.setattr(adapters, "_REFUSED", {})


@pytest.fixture(autouse=True)
def masked_is_unused(monkeypatch):
    """Modules take a shorter path until the process first uses `masked`."""
    monkeypatch.setattr(blocks, "ever_used", False)
