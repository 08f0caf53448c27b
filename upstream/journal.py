"""The append-only record of one test file's run on one side. It is what lets a run resume."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any


class Journal:
    """A JSON Lines file. A later line about a test replaces an earlier one."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def add(self, **entry: Any) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("a", encoding="utf-8") as file:
            # The leading newline ends a line that an interrupted run left unfinished.
            file.write("\n" + json.dumps(entry))

    def _entries(self) -> list[dict[str, Any]]:
        if not self.path.exists():
            return []
        entries = []
        for line in self.path.read_text(encoding="utf-8").splitlines():
            try:
                entries.append(json.loads(line))
            except json.JSONDecodeError:
                continue  # An unfinished line: its test runs again.
        return entries

    def latest(self, key: str) -> Any:
        """The last value written under `key`, or None."""
        return next((entry[key] for entry in reversed(self._entries()) if key in entry), None)

    def results(self) -> dict[str, dict[str, Any]]:
        """Each finished test's entry, by its pytest node id."""
        return {entry["test"]: entry for entry in self._entries() if "test" in entry}
