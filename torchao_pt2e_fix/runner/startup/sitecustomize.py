"""Python runs this in each process under the runner, because its folder is on PYTHONPATH."""

import importlib.machinery
import importlib.util
import os
import sys

import torchao_pt2e_fix_hook

torchao_pt2e_fix_hook.watch()

# The program sees the path that it would have had, and any sitecustomize that this one hides.
sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
hidden = importlib.machinery.PathFinder.find_spec("sitecustomize")
if hidden and hidden.loader:
    sys.modules["sitecustomize"] = importlib.util.module_from_spec(hidden)
    hidden.loader.exec_module(sys.modules["sitecustomize"])
