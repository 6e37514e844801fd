"""Importing an optional dependency."""

import importlib
from typing import Any

from exporter.errors import InputError


def import_extra(package: str, feature: str) -> Any:
    """Import `package`, or raise `InputError` that says that `feature` needs it."""
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError as error:
        raise InputError(f"{feature} needs {package}. Install it with: pip install {package}") from error
