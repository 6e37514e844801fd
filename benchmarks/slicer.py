"""supervision's InferenceSlicer around ONNX Runtime, for a YOLOv5 file at 640 px. It imports nothing of this project.

Usage: slicer.py MODEL IMAGE_DIRECTORY OUTPUT_DIRECTORY OVERLAP_PIXELS FILTER METRIC
"""

import os
import sys
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import onnxruntime
import supervision

_SIZE, _CONF_THRES, _IOU_THRES = 640, 0.25, 0.45


def main(
    model: str, image_directory: str, output_directory: str, overlap: str, overlap_filter: str, metric: str
) -> None:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])

    def detect_tile(tile: Any) -> supervision.Detections:
        canvas = cv2.copyMakeBorder(
            tile, 0, _SIZE - tile.shape[0], 0, _SIZE - tile.shape[1], cv2.BORDER_CONSTANT, value=(114,) * 3
        )
        rows = session.run(None, {"images": cv2.dnn.blobFromImage(canvas, 1 / 255, swapRB=True)})[0][0]
        rows = rows[rows[:, 4] > _CONF_THRES]
        confidences, class_ids = rows[:, 4] * rows[:, 5:].max(axis=1), rows[:, 5:].argmax(axis=1)
        boxes = np.hstack([rows[:, :2] - rows[:, 2:4] / 2, rows[:, 2:4]])
        indices = np.array(cv2.dnn.NMSBoxesBatched(boxes, confidences, class_ids, _CONF_THRES, _IOU_THRES), np.int64)  # type: ignore[arg-type]
        return supervision.Detections(
            supervision.xywh_to_xyxy(boxes[indices]).clip(0, tile.shape[1::-1] * 2),
            None,
            confidences[indices],
            class_ids[indices],
        )

    slicer = supervision.InferenceSlicer(
        detect_tile, _SIZE, int(overlap), overlap_filter, overlap_metric=metric, thread_workers=os.cpu_count() or 1
    )
    Path(output_directory).mkdir(parents=True, exist_ok=True)
    for path in sorted(Path(image_directory).iterdir()):
        image: Any = cv2.imread(str(path))
        detections: Any = slicer(image)
        corners = detections.xyxy / (image.shape[1::-1] * 2)
        rows = np.column_stack(
            [detections.class_id, (corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]]
        )
        np.savetxt(Path(output_directory, f"{path.stem}.txt"), rows, "%g")


if __name__ == "__main__":
    main(*sys.argv[1:])
