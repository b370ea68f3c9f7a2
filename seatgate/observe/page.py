"""The operator's page."""


def load() -> tuple[bytes, dict[str, str]]:
    """The page and the headers to send with it."""
    raise NotImplementedError
