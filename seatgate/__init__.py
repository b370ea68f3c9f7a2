"""seatgate: every request is authenticated, counted exactly, and either read whole or refused with the count."""

__version__ = "1.0.0"
