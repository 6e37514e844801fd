"""The facts that identify a run in its report."""

import datetime
from collections.abc import Iterable, Sequence
from pathlib import Path

from exporter.core.nms import Thresholds
from exporter.data.labels import Sample
from exporter.export.versions import get_library_versions
from exporter.system.ownership import hash_file


def describe_run(files: Iterable[str], dataset: str, samples: Sequence[Sample]) -> dict[str, str]:
    """Return facts by title. Of `files`, those that are not local files, such as URLs, have no hash."""
    versions = ", ".join(f"{name} {version}" for name, version in get_library_versions().items())
    return {
        "Date": datetime.datetime.now(datetime.timezone.utc).strftime("%Y-%m-%d %H:%M UTC"),
        "Versions": versions,
        **{f"SHA-256 of {file}": hash_file(Path(file)) for file in files if Path(file).is_file()},
        "Dataset": f"{dataset}: {len(samples):,} images, {sum(len(sample.labels) for sample in samples):,} labels",
    }


def format_thresholds(thresholds: Thresholds) -> str:
    nms = "class-agnostic NMS" if thresholds.agnostic_nms else "NMS"
    return (
        f"confidence {thresholds.conf_thres}, {nms} at IoU {thresholds.iou_thres}, "
        f"at most {thresholds.max_det} detections"
    )
