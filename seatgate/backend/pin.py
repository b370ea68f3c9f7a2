"""Noticing that the model's files have changed under a pinned revision."""

import threading
from contextlib import suppress

from seatgate.backend.model_files import ModelFiles
from seatgate.errors import SetupError
from seatgate.record import Notify

INTERVAL_SECONDS = 2.0
WARNING = (
    "the model's files have changed while FRONT_MODEL_REVISION has not, so caches may mix two "
    "models; set a new revision, or remove the setting"
)


class PinWatch:
    def __init__(self, files: ModelFiles, notify: Notify) -> None:
        self.changed = False
        self._files = files
        self._notify = notify
        self._original: object = None
        self._stopped = threading.Event()

    def start(self) -> None:
        self._check()
        threading.Thread(target=self._check_forever, name="pin", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _check_forever(self) -> None:
        while not self._stopped.wait(INTERVAL_SECONDS):
            self._check()

    def _check(self) -> None:
        with suppress(SetupError):  # they may be half copied; the next check sees them whole
            current = self._files.renderer().fingerprint, self._files.weights()
            self._original = self._original or current
            changed = current != self._original
            if changed and not self.changed:
                self._notify("warning", "files_changed_under_pin", {"message": WARNING})
            self.changed = changed
