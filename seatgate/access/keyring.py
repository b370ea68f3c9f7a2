"""The keys in force, and telling whose a request is."""

import math
from contextlib import suppress

from seatgate.access.keyfile import DEFAULT_KEY, SCOPES, Key, digest_of, read_keys
from seatgate.config import Settings
from seatgate.errors import Refusal, SetupError


class Keyring:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._file_marks: list[object] = []
        self._stored: dict[str, Key] = {}
        self._token: str | None = None
        self.problem: str | None = None  # what is wrong with the key file or the token file
        self.reload(force=True)
        if self.problem or not self.keys:
            raise SetupError(
                self.problem
                or "there is no key; set FRONT_TOKEN, or set FRONT_KEYS and run `keys add NAME`"
            )

    def authenticate(self, authorization: str, now: float) -> Key:
        scheme, _, token = authorization.partition(" ")
        # Looked up by digest, so the time taken says nothing about a token.
        key, until = self._by_digest.get(digest_of(token.strip()), (None, 0.0))
        if key is None or scheme.lower() != "bearer":
            hint = "send a valid key as Authorization: Bearer TOKEN"
        elif now >= until:
            hint = "this token has expired; ask the operator for a new one"
        else:
            return key
        raise Refusal(
            "authentication_error",
            "unauthorized",
            hint,
            terse=True,
            extra_headers={"WWW-Authenticate": "Bearer"},
        )

    def reload(self, *, force: bool = False) -> bool:
        """Read the files again if they changed, and say whether they were read. A broken one keeps the last keys."""
        marks = self._marks()
        if marks == self._file_marks and not force:
            return False
        self._file_marks = marks
        problem = None
        try:  # each on its own, so that a broken token file cannot hold up a revocation
            self._token = self._settings.default_token()
        except SetupError as error:
            problem = str(error)
        try:
            self._stored = read_keys(self._settings.keys) if self._settings.keys else {}
        except SetupError as error:
            problem = str(error)
        self.problem = problem
        self._index()
        return True

    def _index(self) -> None:
        keys = dict(self._stored)
        if self._token:
            keys[DEFAULT_KEY] = Key(DEFAULT_KEY, digest_of(self._token), SCOPES)
        by_digest: dict[str, tuple[Key | None, float]] = {}
        for key in keys.values():
            until = math.inf if key.expires is None else key.expires
            if key.old_digest:
                by_digest[key.old_digest] = key, min(until, key.old_expires or 0)
            by_digest[key.digest] = key, until
        self.keys, self._by_digest = keys, by_digest

    def _marks(self) -> list[object]:
        marks: list[object] = []
        for path in filter(None, (self._settings.keys, self._settings.token_file)):
            with suppress(OSError):
                status = path.stat()
                marks.append(
                    (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
                )
        return marks
