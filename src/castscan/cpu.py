"""The CPU count for sizing thread pools."""

import os


def get_cpu_count() -> int:
    """Return the number of CPUs available to this process, which in a container may be below the host's."""
    return os.process_cpu_count() or 1
