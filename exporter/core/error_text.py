"""An error with its limit, for a summary."""

import math


def format_with_limit(error: float, limit: float, unit: str = "", scale: float = 1) -> str:
    """Both values are multiplied by `scale`. Only a percent sign is repeated after the limit."""
    text, suffix = str(error) if isinstance(error, int) else f"{scale * error:.2g}", unit if unit == "%" else ""
    return f"{text}{unit} ({f'limit {scale * limit:.4g}{suffix}' if math.isfinite(limit) else 'no limit'})"
