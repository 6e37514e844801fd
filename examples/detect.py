"""Run an exported detector with ONNX Runtime, OpenCV and NumPy alone: python detect.py best.onnx image.jpg

It takes a static export with a float32 input, and prints x1, y1, x2, y2, confidence and name for each detection.
"""

import json
import sys

import cv2
import numpy as np
import onnxruntime


def detect_objects(session, manifest, image):
    (height, width), layout = manifest["imgsz"], manifest["outputs"]
    thresholds = layout["default_thresholds"]

    # Letterbox: scale to fit, center, pad with gray.
    gain = min(height / image.shape[0], width / image.shape[1])
    resized_height, resized_width = round(image.shape[0] * gain), round(image.shape[1] * gain)
    top, left = (height - resized_height) // 2, (width - resized_width) // 2
    canvas = np.full((height, width, 3), 114, np.uint8)
    canvas[top : top + resized_height, left : left + resized_width] = cv2.resize(image, (resized_width, resized_height))
    output = session.run(["output0"], {"images": cv2.dnn.blobFromImage(canvas, 1 / 255, swapRB=True)})[0][0]

    # A row is cx, cy, w, h, objectness if the family has it, and a score per class.
    rows = output.T if layout["axis_order"] == "columns_first" else output
    scores = {
        "class": lambda: rows[:, 4:],
        "objectness": lambda: rows[:, 4:5],
        "objectness_times_class": lambda: rows[:, 4:5] * rows[:, 5:],
    }[layout["score_rule"]]()
    confidences, class_ids = scores.max(axis=1), scores.argmax(axis=1)
    boxes = np.hstack([rows[:, :2] - rows[:, 2:4] / 2, rows[:, 2:4]])
    indices = cv2.dnn.NMSBoxesBatched(boxes, confidences, class_ids, thresholds["conf_thres"], thresholds["iou_thres"])

    for index in indices[: thresholds["max_det"]]:
        corners = np.array([boxes[index, :2], boxes[index, :2] + boxes[index, 2:]])
        corners = ((corners - (left, top)) / gain).clip(0, image.shape[1::-1])
        yield *corners.ravel(), confidences[index], manifest["names"][class_ids[index]]


if __name__ == "__main__":
    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
    manifest = json.loads(session.get_modelmeta().custom_metadata_map["yolo_export"])
    for detection in detect_objects(session, manifest, cv2.imread(sys.argv[2])):
        print(*detection)
