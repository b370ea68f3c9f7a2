"""An independent check of the ids. Through the relay, the shim's bill only echoes our own count back to us."""

import random
import threading
import time
from contextlib import suppress

from seatgate.admission.call import Overlong, Prompts, Tokenize
from seatgate.errors import Refusal
from seatgate.record import Notify

INTERVAL_SECONDS = 5.0


class Audit:
    def __init__(self, tokenize: Tokenize, notify: Notify) -> None:
        self._tokenize, self._notify = tokenize, notify
        self._turn = threading.Lock()
        self._due = 0.0
        self.checked = 0
        self.trusted = (
            True  # once false, ids are not reused and prompts are counted whole, until a restart
        )

    def offer(self, prompts: Prompts | None) -> None:
        """Now and then, have one of these prompts tokenized whole, on a thread of its own."""
        if (
            prompts
            and prompts.head_ids
            and time.monotonic() >= self._due
            and self._turn.acquire(blocking=False)
        ):
            self._due = time.monotonic() + INTERVAL_SECONDS
            sample = prompts.whole(random.choice(list(prompts.tails)))
            threading.Thread(target=self._check, args=sample, name="audit", daemon=True).start()

    def _check(self, text: str, ids: list[int]) -> None:
        try:
            with suppress(Refusal, Overlong):  # an outage says nothing about the ids
                if self._tokenize(text) != ids:
                    self.trusted = False
                    message = (
                        "a prompt tokenized whole differs from its ids counted by seam; ids are no longer reused and "
                        "prompts are counted whole. Recent answers may be wrong: run `doctor`, then restart"
                    )
                    self._notify("error", "audit_failed", {"message": message})
                self.checked += 1
        finally:
            self._turn.release()
