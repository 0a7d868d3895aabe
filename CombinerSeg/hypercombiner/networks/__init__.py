"""Network architectures. The `models` package loads their weights."""
