"""The key file: its format, and changing it safely. It holds digests of tokens, never tokens."""

import fcntl
import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from seatgate.config import NAME, NAME_RULE, read_text
from seatgate.errors import SetupError

FORMAT_VERSION = 1
SCOPES = ("decide", "monitor")
DEFAULT_KEY = "default"
MIN_WEIGHT, MAX_WEIGHT = 0.001, 1000
MAX_QUOTA = 10**12
_DIGEST = re.compile(r"sha256:[0-9a-f]{64}")


def digest_of(token: str) -> str:
    """A fast hash is enough: a stored token is 256 random bits, not a password."""
    return "sha256:" + hashlib.sha256(token.encode()).hexdigest()


@dataclass(frozen=True)
class Key:
    name: str
    digest: str
    scopes: tuple[str, ...] = ("decide",)
    rpm: int | None = None
    tpm: int | None = None
    weight: float = 1.0
    expires: int | None = None  # Unix time
    old_digest: str | None = None  # of the token before the last rotation
    old_expires: int | None = None

    def __post_init__(self) -> None:
        def whole(value: object, low: int, high: int) -> bool:
            return value is None or (type(value) is int and low <= value <= high)

        rules = {
            f"name must be {NAME_RULE}": NAME.fullmatch(self.name),
            "a digest must be sha256: and 64 hexadecimal digits": _DIGEST.fullmatch(self.digest)
            and (self.old_digest is None or _DIGEST.fullmatch(self.old_digest)),
            f"scopes must be a list of some of {', '.join(SCOPES)}": self.scopes
            and set(self.scopes) <= set(SCOPES),
            "rpm and tpm must be whole numbers above 0": whole(self.rpm, 1, MAX_QUOTA)
            and whole(self.tpm, 1, MAX_QUOTA),
            f"weight must be from {MIN_WEIGHT} to {MAX_WEIGHT}": MIN_WEIGHT
            <= self.weight
            <= MAX_WEIGHT,
            "an expiry must be a Unix time": whole(self.expires, 0, 2**37)
            and whole(self.old_expires, 0, 2**37),
        }
        for rule, holds in rules.items():
            if not holds:
                raise ValueError(rule)


def read_keys(path: Path) -> dict[str, Key]:
    if not os.path.lexists(path) and os.access(
        next(filter(os.path.exists, path.absolute().parents)), os.X_OK
    ):
        return {}  # truly missing, not merely in a folder that we may not enter
    text = read_text(path, "the key file")
    try:
        document = json.loads(text)
        if not isinstance(document, dict) or not isinstance(document.get("keys"), list):
            raise ValueError("it must be an object with version and a list of keys")
        if type(version := document.get("version")) is int and version > FORMAT_VERSION:
            raise SetupError(
                f"the key file {path} is in format version {version}, from a later release; upgrade seatgate"
            )
        if version != FORMAT_VERSION:
            raise ValueError(f"version must be the number {FORMAT_VERSION}")
        keys = [_key(entry, index) for index, entry in enumerate(document["keys"], 1)]
        names = {key.name for key in keys} - {DEFAULT_KEY}
        if not len(keys) == len(names) == len({key.digest for key in keys}):
            raise ValueError(f"a name or digest stands twice, or a key is named {DEFAULT_KEY}")
    except (ValueError, RecursionError) as error:
        raise SetupError(
            f"the key file {path} is broken ({error}); mend it or restore a copy"
        ) from None
    return {key.name: key for key in keys}


def _key(entry: Any, index: int) -> Key:
    try:
        if odd := (entry.keys() - {each.name for each in fields(Key)}) or (
            {"name", "digest", "scopes"} - entry.keys()
        ):
            raise ValueError(
                f"the field {min(odd)!r} is {'unknown' if min(odd) in entry else 'missing'}"
            )
        return Key(**entry | {"scopes": tuple(scope.lower() for scope in entry["scopes"])})
    except ValueError as rule:
        raise ValueError(f"key {index}: {rule}") from None
    except (TypeError, AttributeError):
        raise ValueError(
            f"key {index}: name, digests and scopes must be strings, and weight a number"
        ) from None


@contextmanager
def editing_keys(path: Path) -> Iterator[dict[str, Key]]:
    """Read, change and replace the file, one command at a time. A crash leaves the old file or the new one."""
    path = path.resolve()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)  # on the folder, since the file itself is replaced
            keys = read_keys(path)
            yield keys
            _replace(
                path, {"version": FORMAT_VERSION, "keys": [asdict(key) for key in keys.values()]}
            )
            os.fsync(folder)
        finally:
            os.close(folder)
    except OSError as error:
        raise SetupError(
            f"cannot write the key file {path}: {error.strerror}; it is unchanged"
        ) from None


def _replace(path: Path, document: object) -> None:
    draft = path.with_name(f".{path.name}.new")
    draft.unlink(missing_ok=True)
    with open(
        os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w", encoding="utf-8"
    ) as file:
        if (
            os.geteuid() == 0
        ):  # root edits on behalf of the service, which must still be able to read the file
            owner = (path if path.exists() else path.parent).stat()
            os.fchown(file.fileno(), owner.st_uid, owner.st_gid)
        file.write(json.dumps(document, indent=2) + "\n")
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
