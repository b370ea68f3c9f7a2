"""All that stands between a shim and its vLLM."""
