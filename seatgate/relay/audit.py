"""An independent check of the ids that the relay hands on.

Through the relay, the token count that the shim reports only echoes our own. So now and then one
prompt is tokenized whole, and compared with the ids that admission joined from its parts.
"""

import random
import threading
import time

from seatgate.admission.call import Overlong, Prompts
from seatgate.backend.replica import Replica
from seatgate.record import Notify
from seatgate.web.client import TransportError

INTERVAL_SECONDS = 5.0
TOKENIZE_SECONDS = 30.0
FAILED = (
    "a prompt tokenized whole differs from the same prompt tokenized in parts; ids are no longer "
    "reused and prompts are counted whole. Recent answers may be wrong: run `doctor`, then restart"
)


class Audit:
    def __init__(self, notify: Notify) -> None:
        self._notify = notify
        self._running = threading.Lock()
        self._due = 0.0
        self.checked = 0
        # Once false, ids are not reused and prompts are counted whole, until a restart.
        self.trusted = True

    def offer(self, replica: Replica, prompts: Prompts | None) -> None:
        """If a check is due, have one of these prompts tokenized whole, on a thread of its own."""
        if prompts is None or not prompts.head_ids:
            return  # these were tokenized whole already
        if time.monotonic() < self._due or not self._running.acquire(blocking=False):
            return
        self._due = time.monotonic() + INTERVAL_SECONDS
        check = threading.Thread(target=self._check, args=(replica, prompts), name="audit")
        check.daemon = True
        try:
            check.start()
        except RuntimeError:  # the system is out of threads; a later call will be checked
            self._running.release()

    def _check(self, replica: Replica, prompts: Prompts) -> None:
        try:
            text, ids = prompts.whole(random.choice(list(prompts.tails)))
            if replica.tokenize(text, TOKENIZE_SECONDS) != ids:
                self.trusted = False
                self._notify("error", "audit_failed", {"message": FAILED})
            self.checked += 1
        except (TransportError, Overlong):
            pass  # an outage says nothing about the ids
        finally:
            self._running.release()
