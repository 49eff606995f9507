"""A pytest plugin that runs those tests for the device which no other process has taken."""

import os
import random
import re

import pytest
import torch

from .journal import SPOILED, Journal

# These run whole models. They are all required, and go first because they take the longest.
MODELS = "test_models.py"
MOST_CHARACTERS = 2000  # Of a failure's text.


def pytest_addoption(parser):
    parser.addoption("--journal", metavar="DIR", help="the folder that the processes share")
    parser.addoption("--require-all", action="store_true", help="make no test optional")


def pytest_configure(config):
    config.pluginmanager.register(Worker(config))


class Worker:
    def __init__(self, config):
        self.journal = Journal(config.getoption("journal"))
        self.requires_all = config.getoption("require_all")
        self.device = torch.device(config.getoption("device"))
        self.reports = []

    def pytest_collectreport(self, report):
        if report.failed:
            self.journal.write({report.nodeid: outcome_of(report)}, text_of(report))

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        """Each test function is required with one set of its parameters. The others come last.

        The list is shuffled: in the suite's own order, neighbours need the same kernels, and every
        process would compile each of those at the same moment.
        """
        ours = [item for item in items if "triton-torch" in item.name]
        random.Random(0).shuffle(ours)
        ours.sort(key=lambda item: item.path.name != MODELS)
        needs, functions = {}, set()
        for item in ours:
            is_required = item.function not in functions or item.path.name == MODELS
            needs[item.nodeid] = "required" if is_required or self.requires_all else "optional"
            functions.add(item.function)
        items[:] = sorted(ours, key=lambda item: needs[item.nodeid] == "optional")
        self.journal.write(needs)

    def pytest_runtestloop(self, session):
        for item in session.items:
            if self.journal.claim(item.nodeid):
                self.run(item)
        return True

    def pytest_runtest_logreport(self, report):
        self.reports.append(report)

    def run(self, item):
        self.reports.clear()
        item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        # Those of the set-up, the call and the tear-down. The first that failed tells the most.
        report = min(self.reports, key=lambda each: (not each.failed, each.passed))
        if fault := device_fault(self.device):
            self.journal.write({item.nodeid: "failed"}, f"{text_of(report)}\n{fault}".strip())
            os._exit(SPOILED)  # Every later call of CUDA would fail, those of a clean exit too.
        self.journal.write({item.nodeid: outcome_of(report)}, text_of(report))


def device_fault(device):
    """A kernel's fault shows only once the host waits, which its own test may not have done."""
    if device.type != "cuda":
        return None
    try:
        torch.ones(1, device=device).item()
        torch.cuda.synchronize()
    except RuntimeError as error:
        return f"The device is spoiled after this test: {error}"[:MOST_CHARACTERS]
    return None


def outcome_of(report):
    """A GPU machine may lack a library that only some tests need."""
    missing = re.search(r"ModuleNotFoundError: No module named '(\w+)'", report.longreprtext)
    if report.failed and missing and missing[1] not in ("anynorm", "torch", "triton"):
        return "skipped"
    return report.outcome


def text_of(report):
    return report.longreprtext[-MOST_CHARACTERS:]
