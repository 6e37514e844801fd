"""Format a result as a JSON record, as CSV rows or as the rows of a label file."""

import csv
import io
import json
import re
from typing import Any

from exporter.core.registry import TASKS
from exporter.runtime.detector import Detector, Result

CSV_HEADER = "Image Name,Prediction,Confidence,class_id,x1,y1,x2,y2,frame,time,track_id\r\n"
"""The first three columns are those of upstream's detect.py."""
_RECORD_KEYS = re.compile(r"source frame (time )?width height (detections|top5)")
_DETECTION_KEYS = r"(xyxy )?confidence class_id name({})"
_LABEL_VALUE = re.compile(rb"\d\.\d{6}")
_LABEL_TOLERANCE = 1e-5
"""FP32 rounding depends on the thread count, and can change a label's last decimals."""


def format_json_line(result: Result, detector: Detector) -> str:
    height, width = result.image.shape[:2]
    record: dict[str, Any] = {"source": str(result.source), "frame": 0}
    if frame := result.frame:
        record = {"source": frame.footage.name, "frame": frame.number, "time": round(frame.seconds, 6)}
    record |= {"width": width, "height": height} | TASKS[detector.task].make_record(result.detections, detector.name)
    return json.dumps(record, ensure_ascii=False) + "\n"


def format_csv_rows(result: Result) -> str:
    """Return a row for each detection, or one for a classifier's best class."""
    objects, frame, text = TASKS[result.detections.task].get_objects(result.detections), result.frame, io.StringIO()
    source = _escape_formula(frame.footage.name if frame else str(result.source))
    position = (frame.number, round(frame.seconds, 6)) if frame else (0, "")
    track_ids = [""] * len(objects) if objects.track_id is None else objects.track_id.tolist()
    for (box, confidence, class_id), track_id in zip(objects, track_ids, strict=True):
        name, corners = _escape_formula(objects.get_name(class_id)), (round(value, 3) for value in box)
        csv.writer(text).writerow([source, name, round(confidence, 6), class_id, *corners, *position, track_id])
    return text.getvalue()


def _escape_formula(text: str) -> str:
    """A spreadsheet would evaluate a cell that starts with one of these characters."""
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text


def is_json_line(line: bytes) -> bool:
    """Return whether `line` has exactly the keys and formatting of `format_json_line`."""
    task_keys = "|".join("".join(f" {key}" for key in task.record_keys) for task in TASKS)
    try:
        record = json.loads(line)
        detections = record.get("detections") or record.get("top5") or []
        return (
            (json.dumps(record, ensure_ascii=False) + "\n").encode(errors="backslashreplace") == line
            and _RECORD_KEYS.fullmatch(" ".join(record)) is not None
            and all(re.fullmatch(_DETECTION_KEYS.format(task_keys), " ".join(detection)) for detection in detections)
        )
    except (ValueError, TypeError, AttributeError, RecursionError):
        return False


def are_labels_equal(first: bytes, second: bytes) -> bool:
    """Return whether two outputs of `format_labels` differ only by FP32 rounding."""
    value_pairs = zip(_LABEL_VALUE.findall(first), _LABEL_VALUE.findall(second), strict=False)
    return _LABEL_VALUE.split(first) == _LABEL_VALUE.split(second) and all(
        abs(float(left) - float(right)) <= _LABEL_TOLERANCE for left, right in value_pairs
    )


def format_labels(result: Result, detector: Detector, save_conf: bool) -> str:
    height, width = result.image.shape[:2]
    return TASKS[detector.task].format_labels(result.detections, (height, width), detector.name, save_conf)
