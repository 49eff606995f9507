"""Running the tests for the device in several processes, and replacing those that a test ruins."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from .journal import SPOILED, Journal

POLL_SECONDS = 1.0
HANG_SECONDS = 180  # The longest that one test may take. Inductor's take the longest.
_ALL_IS_DONE = (0, 1, 5)  # pytest's statuses: all passed, some failed, this one got none.


def run(options, workers, deadline):
    """Yield the outcomes so far, again and again, until the tests or the time have run out.

    `options` are pytest's.
    """
    with tempfile.TemporaryDirectory(prefix="anynorm-check-") as folder:
        journal = Journal(folder)
        processes = [_Process(options, journal) for _ in range(workers)]
        try:
            while processes and time.time() < deadline:
                time.sleep(POLL_SECONDS)
                processes = list(filter(None, (each.or_successor() for each in processes)))
                journal.read()
                yield _outcomes(journal)
        finally:
            for process in processes:
                kill(process.child)
        journal.read()
        yield _outcomes(journal)


class _Process:
    def __init__(self, options, journal):
        self.options, self.journal = options, journal
        plugin = ["-p", "benchmarks.gpu.worker", f"--journal={journal.folder}"]
        quiet = ["--continue-on-collection-errors", "--tb=short", "-p", "no:cacheprovider"]
        descriptor, self.log = tempfile.mkstemp(".log", dir=journal.folder)
        with open(descriptor) as log:
            self.child = start(["pytest", *plugin, *quiet, *options], stdout=log, stderr=log)

    def or_successor(self):
        """This process while it works, a new one if a test has ruined it, or else None."""
        status = self.child.poll()
        self.journal.read()  # After the poll, so that it has all that an ended process wrote.
        running = self.journal.running_in(self.child.pid)
        hangs = running is not None and time.time() - running.time > HANG_SECONDS
        if status is None and not hangs:
            return self
        kill(self.child)
        ending = f"Its process ended with status {status}."
        output = Path(self.log).read_text(errors="replace")[-2000:]
        if running:
            reason = f"It ran for more than {HANG_SECONDS} s." if status is None else ending
            self.journal.write({running.test: "failed"}, f"{output}\n{reason}")
        elif status != SPOILED:
            # No test is to blame, so another process would end likewise.
            if status not in _ALL_IS_DONE or not self.journal.latest:
                self.journal.write({"pytest": "failed"}, f"{output}\n{ending}")
            return None
        return _Process(self.options, self.journal)


def _outcomes(journal):
    def tests(*outcomes):
        return {
            test: each.text for test, each in journal.latest.items() if each.outcome in outcomes
        }

    # A test that is cut off counts as one that never began.
    waiting = tests("required", "optional", "running")
    unfinished = sorted(test for test in waiting if test in journal.required)
    return {
        "passed": len(tests("passed")),
        "left_out": len(waiting) - len(unfinished),
        "skipped": sorted(tests("skipped")),
        "unfinished": unfinished,
        "failed": tests("failed"),
    }


def start(arguments, **options):
    """`python -m ...`, in a group of its own, so that what it starts can be ended with it."""
    command = [sys.executable, "-m", *map(str, arguments)]
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, process_group=0, **options)


def kill(child):
    with suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)
    with suppress(subprocess.TimeoutExpired):  # A process may be stuck in the driver.
        child.wait(5)
