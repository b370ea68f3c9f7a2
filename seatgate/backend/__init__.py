"""The shims and vLLMs: reaching them, knowing their health, and sharing them fairly."""
