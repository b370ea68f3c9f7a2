"""Someone waiting for a reply, and what ends a wait: a deadline, a hang-up or the queue's end."""

import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue

from seatgate.errors import Refusal, caller_left, deadline_exceeded

# X-Request-Timeout: a number of seconds above 0.
TIMEOUT = re.compile(r"(?=.*[1-9])[0-9]{1,9}(\.[0-9]{1,20})?")
POLL_SECONDS = 0.25  # nothing announces a hang-up, so a waiting request looks for one


@dataclass(eq=False)
class Caller:
    key: str
    weight: float
    deadline: float  # the caller's own, on the monotonic clock; infinite if it stated none
    queue_deadline: float
    gone: Callable[[], bool]
    _wakeups: SimpleQueue[None] = field(default_factory=SimpleQueue)

    def wake(self) -> None:
        self._wakeups.put(None)

    def check_deadline(self) -> None:
        if time.monotonic() >= self.deadline:
            raise deadline_exceeded()

    def check_present(self) -> None:
        if self.gone():
            raise caller_left()

    def wait(self, done: Callable[[], bool], queued: Callable[[], bool]) -> None:
        """Sleep until `done()`. Whoever makes it true calls `wake`."""
        while not done():
            self.check_deadline()
            now = time.monotonic()
            if now >= self.queue_deadline and queued():
                cause = "the gateway is too busy to start this request in time"
                raise Refusal("queue_timeout", cause, "retry later")
            time_left = max(0.0, self.deadline - now)
            try:
                self._wakeups.get(timeout=min(POLL_SECONDS, time_left))
            except Empty:
                self.check_present()
