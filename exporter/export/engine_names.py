"""The file names of a model's engines."""

from exporter.engine.builders import Builder

_SUFFIXES = {"tensorrt": ".engine", "tensorrt-rtx": ".rtx.engine"}


def get_engine_name(stem: str, builder: Builder) -> str:
    return stem + _SUFFIXES[builder.name]


def list_engine_names(stem: str) -> list[str]:
    return [stem + suffix for suffix in _SUFFIXES.values()]
