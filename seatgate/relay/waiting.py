"""A wait that ends when its call is cancelled."""

import threading

from seatgate.web.client import Cancel, Cancelled

POLL_SECONDS = 0.1


def wait_for(event: threading.Event, cancel: Cancel) -> None:
    while not event.wait(POLL_SECONDS):
        if cancel.cancelled:
            raise Cancelled
