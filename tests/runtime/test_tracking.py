"""Tracking on generated video, in which two discs cross and a third is hidden for 0.6 s."""

import csv
import json
from collections import defaultdict
from pathlib import Path

import av
import cv2
import numpy as np
import pytest

from exporter.data.video import read_video
from exporter.runtime import Detector, track_objects
from tests.support.checks import run_command

FRAME_COUNT, RADIUS = 60, 12
COLORS = [(40, 40, 220), (220, 120, 30), (40, 200, 40)]


def get_centers(number):
    return np.array([(20 + 2 * number, 30 + number / 2), (140 - 2 * number, 32 + number / 2), (20 + 2 * number, 125)])


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    path = tmp_path_factory.mktemp("tracking") / "paths.mp4"
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 30, {"qp": "10"}, width=160, height=160)
        for number in range(FRAME_COUNT):
            image = np.full((160, 160, 3), 170, np.uint8)
            for center, color in zip(get_centers(number).astype(int).tolist(), COLORS, strict=True):
                cv2.circle(image, center, RADIUS, color, -1, cv2.LINE_AA)
            if 22 <= number < 40:
                image[100:] = 170
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "bgr24")))
        container.mux(stream.encode())
    return path


def collect_ids(results):
    """Return the ids of each path, from the frames in which its disc is apart from the others."""
    ids = defaultdict(set)
    for result in results:
        for (x1, y1, x2, y2), track_id in zip(result.detections.xyxy, result.detections.track_id.tolist(), strict=True):
            distances = np.linalg.norm(get_centers(result.frame.number) - [(x1 + x2) / 2, (y1 + y2) / 2], axis=1)
            if np.sum(distances < 2 * RADIUS) == 1 and distances.min() < 3:
                ids[int(distances.argmin())].add(track_id)
    return sorted(map(sorted, ids.values()))


@pytest.mark.parametrize("stride", [1, 3])
def test_ids_survive_a_crossing_and_an_occlusion(demo_onnx, video, stride):
    assert collect_ids(track_objects(Detector(demo_onnx), read_video(video, stride))) == [[1], [2], [3]]


def test_ids_survive_dropped_frames(demo_onnx, video):
    frames = (frame for frame in read_video(video) if not 20 < frame.number < 41)
    assert collect_ids(track_objects(Detector(demo_onnx), frames)) == [[1], [2], [3]]


def test_weak_detection_continues_a_track_but_starts_none(demo_onnx, video):
    detector = Detector(demo_onnx, conf_thres=0.8)
    confidences = defaultdict(list)
    for result in track_objects(detector, video):
        for track_id, confidence in zip(result.detections.track_id, result.detections.confidence, strict=True):
            confidences[track_id].append(confidence)
    assert min(values[0] for values in confidences.values()) >= 0.8 > min(map(min, confidences.values()))


def test_command_writes_ids_and_counts_each_videos_objects(demo_onnx, video):
    Path("second.mp4").write_bytes(video.read_bytes())
    flags = "--track", "--json", "a.json", "--save-txt", "--save-csv", "--output-dir", "out"
    process = run_command("yolo-run", demo_onnx, "--source", video, "second.mp4", *flags)
    records = [json.loads(line) for line in Path("a.json").read_text().splitlines()]
    ids = [[entry["track_id"] for entry in record["detections"]] for record in records]
    assert ids[:FRAME_COUNT] == ids[FRAME_COUNT:] and sorted(ids[0]) == [1, 2, 3]
    assert f"Tracked    {2 * len(set().union(*ids))} distinct objects: disc (" in process.stdout
    (labels,) = Path("out/labels").rglob("second_60.txt")
    assert [int(row.split()[5]) for row in labels.read_text().splitlines()] == ids[-1]
    rows = csv.DictReader(Path("out/predictions.csv").read_text().splitlines())
    assert [int(row["track_id"]) for row in rows] == [track_id for frame_ids in ids for track_id in frame_ids]
    assert len(list(read_video(next(Path("out").rglob("second.mp4"))))) == FRAME_COUNT
