import signal


def how_it_ended(status: int) -> str:
    """From a child's return code."""
    if status >= 0:
        return f"stopped with status {status}"
    hint = ", which may mean that memory ran out" * (status == -signal.SIGKILL)
    return f"was ended by signal {-status} ({signal.strsignal(-status)}){hint}"
