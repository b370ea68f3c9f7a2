"""A model as some replicas run it: all that a request is counted against and answered by."""

from dataclasses import dataclass, field
from typing import Any

from seatgate.admission.renderer import Renderer


@dataclass(frozen=True)
class Model:
    """A call that was admitted for one may go to any replica with an equal one."""

    name: str
    source: str
    revision: str
    fingerprint: str  # of all that decides its answers; a pinned revision does not follow it
    cap: int
    joiner_id: int | None = field(compare=False)  # None where prompts must be counted whole
    renderer: Renderer = field(compare=False)
    shim_health: dict[str, Any] = field(compare=False)  # the shim's own /health
    shim_models: dict[str, Any] = field(compare=False)  # the shim's own /v1/models

    @property
    def label(self) -> dict[str, str]:
        """What replies show as `model`."""
        return {"name": self.name, "source": self.source, "revision": self.revision}
