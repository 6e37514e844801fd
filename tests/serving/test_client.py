"""yolo-run and Detector with a Triton URL."""

import base64
import json
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import cv2
import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from benchmarks.triton_server import HOST, find_free_ports
from exporter.cli.run import main
from exporter.errors import ExporterError, InputError
from exporter.runtime import Detector, benchmark, run
from exporter.runtime.triton.address import parse_address, redact_url
from tests.support.checks import assert_same_detections, run_python

PROTOCOLS = ["http", "grpc"]


def read_records(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


@pytest.mark.slow
@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("model", ["demo", "chain"])
def test_served_detections_equal_local_detections(server, protocol, model, local_detector, scenes, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.open(scenes[9]).transpose(Image.Transpose.ROTATE_90).save(tmp_path / "rotated.jpg", exif=exif)
    items = [*scenes, tmp_path / "rotated.jpg", cv2.imread(str(scenes[3]))[:, ::-1]]
    served = Detector(server.get_url(protocol, model))
    assert (served.names, served.imgsz) == (local_detector.names, local_detector.imgsz)
    results = list(served.stream(items))
    for result, item in zip(results, items, strict=True):
        assert_same_detections(result.detections, local_detector(item))
    assert sum(len(result.detections) for result in results) > 100


def test_modified_result_image_is_reencoded(server, scenes):
    served = Detector(server.get_url("grpc", "demo"))
    (result,) = served.stream(scenes[:1])
    result.image[:] = 90
    assert len(result.detections) and not len(served(result.image))


def test_cli_output_equals_local_output(server, export_directory, scenes):
    flags = ["--source", str(scenes[0].parent), "--conf", "0.1", "--classes", "0", "2", "--max-det", "3", "--json"]
    for name, model in (("served", server.get_url("grpc", "demo")), ("local", str(export_directory / "demo.onnx"))):
        assert CliRunner().invoke(main, [model, "--output-dir", name, *flags, f"{name}.jsonl"]).exit_code == 0
    served, local_detector = read_records("served.jsonl"), read_records("local.jsonl")
    for actual, expected in zip(served, local_detector, strict=True):
        assert actual | {"detections": 0} == expected | {"detections": 0}
        for actual_detection, expected_detection in zip(actual["detections"], expected["detections"], strict=True):
            assert actual_detection["name"] == expected_detection["name"] and actual_detection["xyxy"] == pytest.approx(
                expected_detection["xyxy"], abs=0.01
            )
    assert {detection["name"] for record in served for detection in record["detections"]} == {"disc", "triangle"}
    assert len(list(Path("served").glob("[!.]*"))) == len(scenes)


@pytest.mark.slow
@pytest.mark.parametrize(("model", "requests"), [("demo", 2000), ("chain", 400)])
def test_concurrent_clients_each_receive_their_own_responses(server, model, requests, local_detector, scenes):
    """Retries are disabled, as they would hide a lost request. Each scene has distinct detections."""
    expected = [local_detector(path) for path in scenes]

    def get_inference_counts():
        stats = json.loads(server.get_response(f"/v2/models/{model.replace('chain', 'chain_network')}/stats")[1])
        return np.array([stats["model_stats"][0][name] for name in ("inference_count", "execution_count")])

    def run_client(index):
        detector = Detector(server.get_url(PROTOCOLS[index % 2], f"{model}?retries=0&timeout=120"))
        scene_indices = np.random.default_rng(index).integers(len(scenes), size=requests // 16)
        return [(scene_index, detector(scenes[scene_index])) for scene_index in scene_indices]

    before = get_inference_counts()
    with ThreadPoolExecutor(16) as pool:
        responses = [pair for pairs in pool.map(run_client, range(16)) for pair in pairs]
    images, batches = get_inference_counts() - before
    assert len(responses) == images == requests and batches < images
    for scene_index, detections in responses:
        assert_same_detections(detections, expected[scene_index])


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_rejected_images_are_reported_and_skipped(server, protocol, scenes, tmp_path):
    (tmp_path / "damaged.png").write_bytes(scenes[1].read_bytes()[:200])
    (tmp_path / "heavy.jpg").write_bytes(scenes[0].read_bytes() + bytes(48 * 2**20))
    source = [scenes[0], tmp_path / "damaged.png", scenes[39], tmp_path / "heavy.jpg", scenes[2]]
    detector = Detector(server.get_url(protocol, "faulty"))
    damaged, too_many_pixels, too_many_bytes = run(detector, source, json="found.jsonl", save_images=False).failures
    assert "damaged.png: cannot be decoded" in damaged and "heavy.jpg: too large" in too_many_bytes
    assert str(scenes[39]) in too_many_pixels and "larger than max_pixels, 60,000" in too_many_pixels
    assert [record["source"] for record in read_records("found.jsonl")] == [str(scenes[0]), str(scenes[2])]
    assert detector.thresholds.conf_thres == 0.5  # the server's default


@pytest.mark.slow
def test_hung_or_killed_server_raises_and_keeps_earlier_results(start_triton, export_directory, scenes, tmp_path):
    for index in range(5000):
        (tmp_path / f"{index:04}.jpg").symlink_to(scenes[0])
    with start_triton(export_directory / "demo-triton" / "python") as server:
        short_timeout_detectors = [
            Detector(server.get_url(protocol, "demo?timeout=1&retries=0")) for protocol in PROTOCOLS
        ]
        server.send_signal(signal.SIGSTOP)
        for detector in short_timeout_detectors:
            with pytest.raises(ExporterError, match=r"no response after 1 attempt \((timed out|Deadline Exceeded)"):
                detector(scenes[0])
        server.send_signal(signal.SIGCONT)
        time.sleep(0.5)
        assert all(
            len(detector(scenes[5])) for detector in short_timeout_detectors
        )  # not the late response, whose size differs

        processes = {}
        for protocol in PROTOCOLS:
            url = server.get_url(protocol, "demo?retries=2").replace("//", "//me:hunter2@")
            flags = ["--source", tmp_path, "--nosave", "--json", f"{protocol}.jsonl"]
            command = [Path(sys.executable).with_name("yolo-run"), url, *flags]
            processes[Path(flags[-1])] = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        deadline = time.monotonic() + 120
        while (
            not all(path.exists() and path.stat().st_size > 5000 for path in processes) and time.monotonic() < deadline
        ):
            time.sleep(0.01)
        server.send_signal(signal.SIGKILL)
    for path, process in processes.items():
        error, recorded_sources = (
            process.communicate(timeout=60)[1],
            [record["source"] for record in read_records(path)],
        )
        assert recorded_sources and recorded_sources == [
            str(tmp_path / f"{index:04}.jpg") for index in range(len(recorded_sources))
        ]
        expected_prefix = (
            f"Error: {server.get_url(path.stem, 'demo')} stopped at {tmp_path / f'{len(recorded_sources):04}.jpg'}"
        )
        assert process.returncode == 1 and error.startswith(f"{expected_prefix}: no response after 3 attempts")
        assert error.endswith("The results before it are kept\n") and error.count("\n") == 1 and "hunter2" not in error


@pytest.fixture
def proxy(server):
    """Start a reverse proxy at /gate that responds with its queued `faults` before it forwards requests."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            proxy_server.logins.append(self.headers["Authorization"])
            status, headers, response_body = (
                proxy_server.faults.popleft() if proxy_server.faults else None,
                [],
                b"<html>busy</html>",
            )
            if status == "drop":
                return
            if status is None:
                with closing(HTTPConnection(HOST, server.ports["http"])) as upstream:
                    upstream.request(self.command, self.path.removeprefix("/gate"), body, dict(self.headers))
                    response = upstream.getresponse()
                    status, headers, response_body = response.status, response.getheaders(), response.read()
            self.send_response(status)
            for name, value in headers:
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(response_body)

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer((HOST, 0), Handler) as proxy_server:
        proxy_server.faults, proxy_server.logins, proxy_server.url = (
            deque(),
            [],
            f"http://me:p%40ss@{HOST}:{proxy_server.server_port}/gate/demo",
        )
        threading.Thread(target=proxy_server.serve_forever, args=(0.01,), daemon=True).start()
        yield proxy_server
        proxy_server.shutdown()


def test_only_transient_errors_are_retried(proxy, local_detector, scenes):
    detector = Detector(f"{proxy.url}?retries=2")
    proxy.faults += [503, "drop"]
    assert_same_detections(detector(scenes[0]), local_detector(scenes[0]))
    assert proxy.logins == [f"Basic {base64.b64encode(b'me:p@ss').decode()}"] * 4
    for faults, message in (
        ([500], "returned"),
        ([200], "not in Triton's protocol"),
        ([503] * 3, "no response after 3 attempts"),
    ):
        proxy.faults += [*faults, "unused"]
        with pytest.raises(ExporterError, match=message):
            detector(scenes[0])
        assert proxy.faults.pop() == "unused" and not proxy.faults


def test_non_triton_response_is_rejected(proxy):
    proxy.faults.append(200)
    with pytest.raises(InputError, match="not in Triton's protocol"):
        Detector(proxy.url)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_invalid_model_or_settings_raise_input_error(server, protocol):
    closed_port_url = f"{protocol}://{HOST}:{find_free_ports(1)[0]}/demo?retries=0"
    for url, settings, message in (
        (closed_port_url, {}, "no response after 1 attempt"),
        (server.get_url(protocol, "other"), {}, "unknown model"),
        (server.get_url(protocol, "demo?version=2"), {}, "version 2"),
        (server.get_url(protocol, "chain_nms"), {}, "not a detector written by yolo-export"),
        (server.get_url(protocol, "demo"), {"imgsz": 640}, "is served at 160x160"),
        (server.get_url(protocol, "demo"), {"device": "cpu"}, "Omit --backend and --device"),
    ):
        with pytest.raises(InputError, match=message):
            Detector(url, **settings)


def test_streams_do_not_leak_sockets(server, scenes):
    detectors = [Detector(server.get_url(protocol, "demo?requests=4")) for protocol in PROTOCOLS]

    def count_descriptors_after(stream_count):
        for detector in detectors * stream_count:
            assert len(list(detector.stream(scenes[:4]))) == 4
        return len(list(Path("/proc/self/fd").iterdir()))

    before = count_descriptors_after(1)
    assert count_descriptors_after(10) < before + 20


def test_benchmark_times_served_model(server):
    assert set(benchmark(Detector(server.get_url("grpc", "demo")), [np.zeros((9, 9, 3), np.uint8)], 0).stages) == {
        "request",
        "whole",
    }


@pytest.mark.parametrize(
    ("url", "server", "tls"),
    [
        ("grpc://localhost/best", "localhost:8001", False),
        ("HTTP://[::1]/best/", "[::1]:8000", False),
        ("https://me:a/b?c#d@e@localhost/a/b/best?timeout=2", "localhost:443/a/b", True),
        (Path("grpcs://me:secret@localhost:9/best"), "localhost:9", True),
    ],
)
def test_parse_address(url, server, tls):
    address = parse_address(url)
    assert (address.server, address.tls, address.model) == (server, tls, "best")
    assert "me:" not in f"{address} {redact_url(url)}"


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("rtsp://me:secret@localhost/best", "starts with one of"),
        ("http://me:secret@localhost:port/best", "host or port"),
        ("http://me:secret@localhost:8000", "does not name"),
        ("grpc://me:secret@localhost/a/best", "does not name"),
        ("https://me:secret@localhost/best.onnx", "nothing is downloaded"),
        ("http://localhost/best?token=secret", "unknown field `token`"),
        ("http://localhost/best?requests=0", ">= 1"),
    ],
)
def test_invalid_url_is_rejected_without_leaking_credentials(url, message):
    result = CliRunner().invoke(main, [url, "--source", "a.jpg"])
    assert result.exit_code == 2 and message in result.output and "secret" not in result.output


def test_local_inference_and_server_steps_do_not_import_tritonclient(export_directory, scenes):
    result = run_python(f"""
import sys
import exporter.export, exporter.serving.steps
from exporter.runtime import Detector
assert len(Detector({str(export_directory / "demo.onnx")!r})({str(scenes[0])!r}))
print(sorted({{"tritonclient", "grpc", "gevent", "torch"}}.intersection(sys.modules)))
sys.modules["tritonclient"] = None
Detector("grpc://127.0.0.1/demo")""")
    assert result.stdout == "[]\n" and "pip install 'tritonclient[grpc,http]'" in result.stderr
