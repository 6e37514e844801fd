"""The report files of one run."""

import re
from collections.abc import Mapping
from pathlib import Path

from exporter.system.atomic_write import check_writable, remove_files, stat_files, write_atomically
from exporter.system.ownership import (
    CHECKSUM_KEY,
    CHECKSUM_PLACEHOLDER,
    check_replaceable,
    embed_checksum,
    embed_json_checksum,
    verify_embedded_checksum,
)

_LEGACY_PATTERNS = {
    "parity.json": rb'\{"format_version": 1, "passed": (true|false), "culprit": [^\n]*\}\n',
    "parity.xml": rb'<testsuite tests="\d+" failures="\d+" skipped="\d+" name="yolo-parity">.*</testsuite>\n',
    "parity.md": rb"## [^\n]+\n\n[^\n]+ images\n\n\| Stage \| Status \| Result \|\n(\|[^\n]+\|\n)+\n(- [^\n]+\n)*",
    "parity.html": rb"<!doctype html>\n.*default-src 'none'; img-src data:;.*\.passed \{ color.*</html>\n?",
}
"""Each report as release 0.1.0 wrote it, without a checksum."""


class ReportFiles:
    """The constructor deletes the previous reports, so that a run that ends without a verdict leaves none."""

    def __init__(self, directory: Path, stem: str, *, overwrite: bool) -> None:
        self._directory, self._overwrite = directory, overwrite
        self._paths = [directory / f"{stem}.{suffix}" for suffix in ("json", "xml", "md", "html")]
        check_writable(directory)
        check_replaceable(self._paths, _is_owned_report, overwrite=overwrite)
        self._removed = stat_files(directory, (path.name for path in self._paths))
        remove_files(directory, self._paths)

    def write_reports(self, texts: Mapping[str, str]) -> None:
        """Write `texts`, by file name, each with its checksum."""
        check_replaceable(self._paths, _is_owned_report, overwrite=self._overwrite)
        files = {name: _add_checksum(name, text.encode(errors="backslashreplace")) for name, text in texts.items()}
        write_atomically(self._directory, files, removed=self._removed)


def _add_checksum(name: str, data: bytes) -> bytes:
    if name.endswith(".json"):
        return embed_json_checksum(data)
    return embed_checksum(data + f"\n<!-- {CHECKSUM_KEY}: {CHECKSUM_PLACEHOLDER} -->\n".encode())


def _is_owned_report(path: Path) -> bool:
    pattern = _LEGACY_PATTERNS.get(path.name)
    return verify_embedded_checksum(
        path.read_bytes(), lambda data: bool(pattern and re.fullmatch(pattern, data, re.DOTALL))
    )
