"""The entry point that `import torch` calls, in every process."""

import os

from millpond import Error, _receiving


def on_import_torch() -> None:
    """Switches on what MILLPOND_ENABLE names. Any process may be sent a tensor of millpond's."""
    _receiving.install()
    value = os.environ.get("MILLPOND_ENABLE", "")
    words = {word.strip() for word in value.lower().split(",")}
    if words <= {"", "0", "false", "no", "off"}:
        return
    cuda = words & {"1", "true", "yes", "on", "cuda"}
    if words - cuda - {"cpu"}:
        raise Error(f"MILLPOND_ENABLE is {value!r}; set it to 1, 0, cuda, cpu or cuda,cpu")
    from millpond.torch import enable

    enable(cuda=bool(cuda), cpu="cpu" in words)
