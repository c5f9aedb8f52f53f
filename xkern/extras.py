"""Imports optional libraries when they are first used."""

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    library = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != library:
            raise
        advice = f'pip install {library}, or in a checkout of xkern: pip install ".[{extra}]"'
        raise ModuleNotFoundError(f"this needs {library}. Install it with: {advice}", name=library) from None
