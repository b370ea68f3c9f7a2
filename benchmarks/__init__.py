"""Benchmarks and the soak. `python3 -m benchmarks --help` lists them; docs/performance.md holds the figures."""
