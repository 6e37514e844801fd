"""The registries of model families and tasks. An entry is imported when it is first used."""

from collections.abc import Iterator
from functools import cache
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Generic, TypeVar

from exporter.errors import InputError

if TYPE_CHECKING:
    from exporter.core.family import Family
    from exporter.core.task import Task

T = TypeVar("T")

DEFAULT_FAMILY, DEFAULT_TASK = "yolov5", "detect"
"""Those of a file that names none."""


class Registry(Generic[T]):
    """Maps a name to the one instance of the class that `references[name]` gives as `module:Class`."""

    def __init__(self, kind: str, **references: str) -> None:
        self._kind, self.references = kind, references

    def __getitem__(self, name: str) -> T:
        if name not in self.references:
            raise InputError(f"unknown {self._kind} {name!r}: expected one of {', '.join(self.references)}")
        instance: T = _instantiate_class(self.references[name])  # type: ignore[assignment]
        return instance

    def __iter__(self) -> Iterator[T]:
        """Yield the newest entry first, so that the default is the last to be offered a file."""
        return (self[name] for name in reversed(self.references))


@cache
def _instantiate_class(reference: str) -> object:
    return resolve_name(reference)()


FAMILIES: "Registry[Family]" = Registry(
    "model family",
    yolov5="exporter.families.yolov5.family:Yolov5",
    anchor_free="exporter.families.anchor_free.family:AnchorFree",
)
TASKS: "Registry[Task]" = Registry(
    "task",
    detect="exporter.tasks.detect.task:Detect",
    segment="exporter.tasks.segment.task:Segment",
    classify="exporter.tasks.classify.task:Classify",
    pose="exporter.tasks.pose.task:Pose",
    obb="exporter.tasks.obb.task:OrientedBoxes",
)
