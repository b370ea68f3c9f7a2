"""The replicas: the one registry of them, their probes and their health."""
