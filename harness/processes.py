"""Run Python in a new process, as a user would from a shell."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def python(
    *args: str | Path, cwd: Path = ROOT, path: Sequence[Path] = (ROOT,)
) -> subprocess.CompletedProcess[str]:
    """`path` comes first in PYTHONPATH. The output is captured, and failure does not raise."""
    folders = [*map(str, path), os.environ.get("PYTHONPATH", "")]
    return subprocess.run(
        [sys.executable, *map(str, args)],
        cwd=cwd,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, folders))},
        capture_output=True,
        encoding="utf-8",
    )


def copy_torchao(folder: Path) -> Path:
    """Copy the installed torchao into `folder`, to be edited. Returns its prepare.py."""
    import torchao

    shutil.copytree(
        Path(torchao.__file__).parent, folder / "torchao", ignore=shutil.ignore_patterns("*.so")
    )
    return folder / "torchao" / "quantization" / "pt2e" / "prepare.py"


def commit_all(folder: Path) -> None:
    """Make `folder` a git repository with a clean work tree."""
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "Start"]):
        subprocess.run([*git, *step], cwd=folder, check=True)
