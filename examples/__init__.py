"""Examples, benchmarks and reproductions. Run them from the repository root, as ``python -m examples.<name>``."""
