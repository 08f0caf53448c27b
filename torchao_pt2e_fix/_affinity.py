"""The CPUs that this process may use, read before torch is imported.

Under `OMP_PROC_BIND`, importing torch binds the process to one of them. The runner undoes that.
"""

import os

CPUS = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
