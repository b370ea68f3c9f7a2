import pytest
from rig import Rig

from seatgate.backend import fleet, monitor, pace


@pytest.fixture
def rigs(tmp_path, monkeypatch):
    """Builds gateways in front of stubs, and stops them when the test ends."""
    monkeypatch.setattr(fleet, "OUTAGE_SECONDS", 0.0)
    # On a busy machine a sound stub can look slow or stuck. Tests of those rules turn them on.
    monkeypatch.setattr(pace, "MIN_PATIENCE_SECONDS", 600.0)
    monkeypatch.setattr(pace, "MAX_FIRST_PATIENCE_SECONDS", 600.0)
    monkeypatch.setattr(pace, "SLOW_MARGIN_SECONDS", 600.0)
    monkeypatch.setattr(monitor, "QUICK_COUNT_SECONDS", 600.0)
    built = []

    def build(**options):
        folder = tmp_path / f"rig{len(built)}"
        folder.mkdir()
        built.append(Rig(folder, **options))
        return built[-1]

    yield build
    for each in built:
        each.close()


@pytest.fixture
def rig(rigs):
    return rigs()
