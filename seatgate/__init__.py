"""seatgate: every request is authenticated, counted exactly, and either read whole or refused with the count."""

import sys

__version__ = "2.0.0"

# Here, and in syntax that any Python can parse, so that every way of starting gets the one line.
if sys.version_info < (3, 11):  # noqa: UP036
    sys.stderr.write(
        "seatgate: this is Python %d.%d; run it with Python 3.11 or later\n" % sys.version_info[:2]
    )  # noqa: UP031
    sys.exit(2)
