import contextlib

import psutil


def followers(ancestor):
    """The ranks other than 0 that run under a process."""
    found = []
    for child in ancestor.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            found += [child] * ("headrace.rank" in child.cmdline())
    return found
