"""What the running gateway says of itself, beside what its settings file says now."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from seatgate.cli.doctor.finding import Finding, ok, warning
from seatgate.client.remote import open_client
from seatgate.config import Settings
from seatgate.errors import SetupError
from seatgate.web.client import TransportError

HEALTH_SECONDS = 15.0  # where systemd holds the port, this request may have to start the gateway


@dataclass(frozen=True)
class RunningGateway:
    settings: Settings
    health: dict[str, Any]  # empty if no gateway answered
    problem: Exception | None = None

    @classmethod
    def ask(cls, settings: Settings) -> "RunningGateway":
        try:
            response = open_client(settings).request("GET", "/health", None, HEALTH_SECONDS)
        except (SetupError, TransportError) as error:
            return cls(settings, {}, error)
        health = response.json()
        if "cap_tokens" not in health:
            return cls(settings, {}, TransportError("answers, but is not a gateway"))
        return cls(settings, health)

    def replica(self, name: str) -> dict[str, Any]:
        """Its entry in /health. Empty under other settings, where the name may mean another."""
        if self._up_to_date:
            for entry in self.health["replicas"]:
                if entry["name"] == name:
                    return dict(entry)
        return {}

    def findings(self) -> Iterator[Finding]:
        if self.problem:
            yield self._unanswered(self.problem)
        elif self._up_to_date:
            yield ok("gateway", "it is running with these settings")
        else:
            yield self._outdated()
        for message in self.health.get("warnings", []):
            yield warning("gateway", f"it reports: {message}", "read the gateway's log")

    @property
    def _up_to_date(self) -> bool:
        return self.health.get("settings_digest") == self.settings.digest()

    def _unanswered(self, problem: Exception) -> Finding:
        if isinstance(problem.__cause__, ConnectionRefusedError):
            return ok("gateway", "it is not running")
        if isinstance(problem, SetupError):
            return warning("gateway", f"it was not asked: {problem.cause}", "check bind and port")
        return warning(
            "gateway",
            f"the server at port {self.settings.port} {problem}",
            "check bind, port and tls_cert, and read the gateway's log",
        )

    def _outdated(self) -> Finding:
        running = [entry["name"] for entry in self.health.get("replicas", [])]
        configured = [replica.name for replica in self.settings.replicas]
        if running != configured:
            return warning(
                "gateway",
                f"it runs the replicas {running}, but the settings name {configured}",
                "reload it: `systemctl reload seatgate`, or send it SIGHUP",
            )
        return warning(
            "gateway",
            "it runs with other settings than these",
            "restart it, or give doctor the same --config and FRONT_* variables",
        )
