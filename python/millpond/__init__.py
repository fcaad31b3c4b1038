"""millpond's allocators, for Python. `millpond.torch` puts them under PyTorch."""

__all__ = ["Error"]


class Error(RuntimeError):
    """millpond cannot be switched on. The message says what to do."""
