"""The C library, and the program, that were installed with this package."""

import ctypes
import functools
import importlib.util

from millpond import Error


@functools.cache
def library() -> ctypes.CDLL:
    """Loads it for all to see, so that what is built against it need not know its path."""
    found = importlib.util.find_spec("millpond._library")
    if found is None:
        raise Error("millpond's C library is missing; install the package with `pip install`")
    loaded = ctypes.CDLL(found.origin, ctypes.RTLD_GLOBAL)
    loaded.millpond_last_error.restype = ctypes.c_char_p
    return loaded


def check(status: int) -> None:
    if status != 0:
        raise Error(library().millpond_last_error().decode())


def program() -> str:
    """Its path. A job is often started with no activated environment, so PATH may lack it."""
    from importlib.metadata import files

    paths = [str(file.locate()) for file in files("millpond") or [] if file.name == "millpond"]
    return paths[0] if paths else "millpond"
