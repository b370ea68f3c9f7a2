"""Stand-ins for the gateway's neighbours, for tests, benchmarks and the demo.

`renderer` builds the prompts, `shim` turns questions into completions, and `vllm` plays the model
server. Each works with the real counterparts of the others. Nothing here imports the gateway, so
that a bug cannot hide by being on both sides.
"""

import json
from importlib import resources
from typing import Any


def default_config() -> dict[str, Any]:
    """A fresh copy of the stub's serve config."""
    config: dict[str, Any] = json.loads(
        resources.files(__name__).joinpath("serve_config.json").read_bytes()
    )
    return config
