"""The retry rules of a long run: what is waited out, and what stops the run."""

import threading
import time
from collections.abc import Callable

from seatgate.client.remote import ConnectionLost, Remote
from seatgate.client.replies import error_message, refusal_reason
from seatgate.errors import SetupError
from seatgate.web.client import Response

OUTAGE_SECONDS = 300.0  # long enough for a model to load again
RECONNECT_SECONDS = 0.5
MIN_WAIT_SECONDS = 0.05
MAX_WAIT_SECONDS = 3600.0


class Sender:
    """Sends a run's requests from any number of threads. The first to fail stops them all."""

    def __init__(self, remote: Remote, say: Callable[[str], None]) -> None:
        self._remote = remote
        self._say = say
        self._reached = False  # until a first reply, a failed connection means a wrong address
        self._lock = threading.Lock()
        self._told: set[str] = set()
        self._stopped = threading.Event()
        self._stop_cause: BaseException | None = None

    def post(self, path: str, body: bytes) -> Response:
        """The gateway's reply, after waiting out a quota, an overload or a restart.

        If the run stops meanwhile, this returns the refusal that it was waiting on.
        """
        give_up_at = time.monotonic() + OUTAGE_SECONDS
        while True:
            self.raise_if_stopped()
            try:
                response = self._remote.request(path, body)
            except ConnectionLost as error:
                if not self._reached or time.monotonic() >= give_up_at:
                    raise
                self._wait(RECONNECT_SECONDS, "connection", error.cause)
                continue
            self._reached = True
            if response.status not in (429, 503):
                return response
            message = error_message(response)
            if refusal_reason(response) == "budget_exhausted":
                self.stop(SetupError(message))
                return response
            seconds = retry_seconds(response)
            if response.status == 429:  # a quota always refills, so this is no outage
                give_up_at = time.monotonic() + seconds + OUTAGE_SECONDS
            elif time.monotonic() >= give_up_at:
                self._stop_unless_healthy(message)
                return response
            self._wait(seconds, str(response.status), message)
            if self._stopped.is_set():
                return response

    def stop(self, cause: BaseException) -> None:
        """Send nothing more. Requests that are under way still get their replies."""
        with self._lock:
            self._stop_cause = self._stop_cause or cause
        self._stopped.set()

    def raise_if_stopped(self) -> None:
        if self._stop_cause:
            raise self._stop_cause

    def _wait(self, seconds: float, kind: str, why: str) -> None:
        with self._lock:
            is_news = kind not in self._told
            self._told.add(kind)
        if is_news:
            self._say(f"waiting to retry: {why}")
        self._stopped.wait(seconds)

    def _stop_unless_healthy(self, message: str) -> None:
        """A healthy gateway that keeps failing one request may still serve the others."""
        if self._remote.request("/health").status != 200:
            cause = f"the gateway stays out of service ({message})"
            self.stop(SetupError(cause, "run `seatgate doctor` on its machine"))


def retry_seconds(response: Response) -> float:
    """How long a refusal asks its caller to wait."""
    for header, units_per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        try:
            seconds = float(response.headers.get(header, "")) / units_per_second
        except ValueError:
            continue
        if seconds >= 0:
            return min(max(seconds, MIN_WAIT_SECONDS), MAX_WAIT_SECONDS)
    return 1.0
