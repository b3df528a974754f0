"""Says what a start is doing, so that the launcher can tell where it has crashed or hung."""

import logging

CHECKING_KERNEL = "checking the GPU kernel"
LOGGER = logging.getLogger(__name__)


def note(doing: str) -> None:
    """`doing` follows the word "while"."""
    LOGGER.debug("%s", doing)
