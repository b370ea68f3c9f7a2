"""Whether a revision that was set by hand can still be true of the model's files."""

import time
from pathlib import Path

from seatgate.backend.weights import changed_at
from seatgate.cli.doctor.finding import Finding, ok, warning
from seatgate.config import Settings


def check_pin(settings: Settings, pinned_in: Path | None) -> Finding:
    """`pinned_in` is the file that sets the revision, or None for a variable. Raises SetupError.

    Nothing records which files a pin was meant for, so this goes by when each was changed.
    """
    pinned = f"it is pinned to {settings.model_revision}"
    if pinned_in is None:
        return ok("revision", f"{pinned}; only a running gateway notices files that change")
    changed = max(
        changed_at(settings.serve_config.parent),
        settings.shim_file.stat().st_ctime,
        settings.serve_config.stat().st_ctime,
    )
    if changed <= pinned_in.stat().st_mtime:
        return ok("revision", f"{pinned}, and the model's files are older than {pinned_in}")
    when = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(changed))
    return warning(
        "revision",
        f"{pinned}, but the model's files changed later, at {when}; caches may mix two models",
        f"change or remove model_revision; if the model is the same, `touch {pinned_in}`",
    )
