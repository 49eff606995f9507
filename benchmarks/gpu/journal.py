"""The folder through which the check's processes share out the tests, and tell what became of them.

An outcome is on disk as soon as it is known, so it outlives its process.
"""

import hashlib
import json
import os
import time
from pathlib import Path
from typing import NamedTuple

SPOILED = 70  # The exit status of a process that leaves because a fault has spoiled its device.


class Entry(NamedTuple):
    test: str
    # Until it is known: "required" or "optional", and then "running".
    outcome: str
    text: str
    process: int
    time: float


_WAITING = ("required", "optional")


class Journal:
    def __init__(self, folder):
        self.folder, self._path = Path(folder), Path(folder, "journal")
        self._path.touch()
        self._position, self.latest, self.required = 0, {}, set()

    def claim(self, test):
        """Whether this process is the first to ask for the test."""
        try:
            (self.folder / hashlib.sha256(test.encode()).hexdigest()).touch(exist_ok=False)
        except FileExistsError:
            return False
        self.write({test: "running"})
        return True

    def write(self, outcomes, text=""):
        """One system call appends all the lines, so those of two processes never mix."""
        entries = (Entry(*each, text, os.getpid(), time.time()) for each in outcomes.items())
        with self._path.open("ab", buffering=0) as file:
            file.write("".join(json.dumps(entry) + "\n" for entry in entries).encode())

    def read(self):
        """Bring `latest`, which has each test's last entry, up to date."""
        with self._path.open("rb") as file:
            file.seek(self._position)
            whole_lines = [line for line in file if line.endswith(b"\n")]
        self._position += sum(map(len, whole_lines))
        for entry in (Entry(*json.loads(line)) for line in whole_lines):
            if entry.outcome == "required":
                self.required.add(entry.test)
            # Each process lists all the tests, also those that others have run.
            if entry.test not in self.latest or entry.outcome not in _WAITING:
                self.latest[entry.test] = entry

    def running_in(self, process):
        running = (each for each in self.latest.values() if each.outcome == "running")
        return next((each for each in running if each.process == process), None)
