"""The files that one validation writes."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from exporter.errors import InputError
from exporter.reports.files import ReportFiles
from exporter.system.atomic_write import remove_files, write_atomically
from exporter.system.ownership import ChecksumIndex, check_replaceable


class OutputFiles:
    """The constructor deletes an earlier run's files, so that a run that ends without a result leaves none."""

    def __init__(self, directory: Path, coco_file_count: int, baseline: Path | None, *, overwrite: bool) -> None:
        if baseline and baseline.resolve() == (directory / "val.json").resolve():
            raise InputError(f"this run would replace its baseline, {baseline}. Give another --output-dir")
        self._directory, self._index = directory, ChecksumIndex(directory)
        self._coco_names = [f"predictions{index + 1 if index else ''}.json" for index in range(coco_file_count)]
        check_replaceable((directory / name for name in self._coco_names), self._index.verify_file, overwrite=overwrite)
        self._reports = ReportFiles(directory, "val", overwrite=overwrite)
        remove_files(directory, list(filter(self._index.verify_file, directory.glob("predictions*.json"))))

    def write_files(self, reports: Mapping[str, str], coco_results: Sequence[bytes]) -> None:
        if files := dict(zip(self._coco_names, coco_results, strict=False)):
            write_atomically(self._directory, files)
            self._index.record_files(files)
        self._reports.write_reports(reports)
