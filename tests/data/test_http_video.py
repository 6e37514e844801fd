"""Video files and HLS playlists on loopback HTTP servers."""

import base64
import re
import threading
import time
from contextlib import closing
from http.server import SimpleHTTPRequestHandler

import pytest

from exporter.data.frames import Gap
from exporter.data.live import LiveSource
from exporter.errors import InputError
from tests.support.videos import read_frame_number, serve_directory, write_video

TIMEOUT = 15


def read_url(url, delay=0):
    """Return the frame numbers and the footage. Fails if the source does not end by itself."""
    numbers, timed_out = [], threading.Event()
    with closing(LiveSource(url)) as source:
        timer = threading.Timer(TIMEOUT, lambda: (timed_out.set(), source.close()))
        timer.start()
        for frame in source:
            numbers.append(read_frame_number(frame.to_image()))
            time.sleep(delay)
        timer.cancel()
    assert not timed_out.is_set()
    return numbers, source.footage


def write_playlist(directory, **options):
    """Write 50 frames as five segments, a0.ts to a4.ts by default."""
    return write_video(directory / "a.m3u8", 50, hls_time="0.4", hls_list_size="0", **options)


def edit_playlist(path, pattern, replacement):
    text, count = re.subn(pattern, replacement, path.read_text())
    assert count
    path.write_text(text)


class UnsizedHandler(SimpleHTTPRequestHandler):
    def send_header(self, keyword, value):
        if keyword != "Content-Length":
            super().send_header(keyword, value)


@pytest.mark.parametrize(("name", "codec"), [("a.ts", "libx264"), ("a.mpg", "mpeg2video"), ("a.h264", "libx264")])
def test_file_without_a_duration_is_read_once(tmp_path, name, codec):
    with serve_directory(write_video(tmp_path / name, 50, codec=codec)) as url:
        numbers, footage = read_url(url)
    assert (numbers, footage.problem) == (list(range(50)), None)


@pytest.mark.parametrize("history_size", [10, 4096])
def test_file_without_content_length_is_read_once(tmp_path, monkeypatch, history_size):
    monkeypatch.setattr("exporter.data.replay._HISTORY_SIZE", history_size)
    with serve_directory(write_video(tmp_path / "a.ts", 50), handler=UnsizedHandler) as url:
        numbers, footage = read_url(url)
    assert (numbers, footage.decoded, footage.problem) == (list(range(50)), 50, None)


def test_frames_dropped_from_a_file_without_content_length_are_reported(tmp_path):
    with serve_directory(write_video(tmp_path / "a.ts", 25), handler=UnsizedHandler) as url:
        numbers, footage = read_url(url, delay=0.2)
    assert footage.problem.startswith(f"{25 - len(numbers)} frames were dropped")


def test_interrupted_download_is_reported(tmp_path):
    class Handler(SimpleHTTPRequestHandler):
        def copyfile(self, source, destination):
            data = source.read()
            destination.write(data[: len(data) // 2 // 188 * 188])

    with serve_directory(write_video(tmp_path / "a.ts", 100), handler=Handler) as url:
        assert read_url(url)[1].problem.startswith("it is truncated")


@pytest.mark.parametrize("options", [{}, {"hls_segment_type": "fmp4"}, {"hls_flags": "single_file"}], ids=str)
def test_hls_over_trusted_https_is_complete(tmp_path, tls, options):
    with serve_directory(write_playlist(tmp_path, **options), tls) as url:
        numbers, footage = read_url(url)
    assert (numbers, footage.problem) == (list(range(50)), None)


def test_hls_byte_ranges_are_requested(tmp_path):
    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            if not self.path.endswith(".ts"):
                return super().do_GET()
            start, end = map(int, re.findall(r"\d+", self.headers["Range"]))
            self.send_response(206)
            self.end_headers()
            return self.wfile.write((tmp_path / "a.ts").read_bytes()[start : end + 1])

    with serve_directory(write_playlist(tmp_path, hls_flags="single_file"), handler=Handler) as url:
        assert read_url(url)[0] == list(range(50))


def test_encrypted_hls_is_decrypted(tmp_path, tls):
    (tmp_path / "key.bin").write_bytes(bytes(range(16)))
    (tmp_path / "key.info").write_text(f"key.bin\n{tmp_path / 'key.bin'}\n")
    with serve_directory(write_playlist(tmp_path, hls_key_info_file=str(tmp_path / "key.info")), tls) as url:
        assert read_url(url)[0] == list(range(50))


def test_hls_follows_redirects_with_password_and_cookies(tmp_path):
    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            if self.headers["Authorization"] != f"Basic {base64.b64encode(b'user:p@ss').decode()}":
                status, headers = 401, {"WWW-Authenticate": 'Basic realm="video"'}
            elif self.path == "/live":
                status, headers = 302, {"Location": "/edge/master.m3u8", "Set-Cookie": "token=1; path=/"}
            elif "token=1" in self.headers.get("Cookie", ""):
                return super().do_GET()
            else:
                status, headers = 403, {}
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            return self.end_headers()

    (tmp_path / "edge").mkdir()
    write_playlist(tmp_path / "edge")
    (tmp_path / "edge/master.m3u8").write_text("#EXTM3U\n#EXT-X-STREAM-INF:BANDWIDTH=1000\na.m3u8\n")
    with serve_directory(tmp_path / "live", handler=Handler) as url:
        assert read_url(url.replace("//", "//user:p%40ss@"))[0] == list(range(50))


@pytest.mark.parametrize("index", [0, 2, 4])
def test_missing_hls_segment_is_reported_and_other_segments_are_read(tmp_path, index):
    playlist = write_playlist(tmp_path)
    (tmp_path / f"a{index}.ts").unlink()
    with serve_directory(playlist) as url:
        numbers, footage = read_url(url)
    assert numbers == [number for number in range(50) if number // 10 != index]
    assert footage.problem.startswith("1 HLS requests failed (HTTP status 404)")


@pytest.mark.parametrize("is_declared", [False, True])
def test_segment_omitted_from_the_playlist_is_a_gap_unless_declared(tmp_path, is_declared):
    playlist = write_playlist(tmp_path)
    edit_playlist(playlist, r"#EXTINF.*\na2\.ts\n", "#EXT-X-DISCONTINUITY\n" if is_declared else "")
    with serve_directory(playlist) as url:
        numbers, footage = read_url(url)
    assert (len(numbers), footage.problem is None) == (40, is_declared)
    assert footage.gaps == ([] if is_declared else [Gap(20, pytest.approx(0.4))])


@pytest.mark.parametrize("is_playlist_encrypted", [False, True])
def test_hls_segments_with_an_untrusted_certificate_are_rejected(tmp_path, tls, untrusted_tls, is_playlist_encrypted):
    playlist = write_playlist(tmp_path)
    with (
        serve_directory(playlist, untrusted_tls) as other_url,
        serve_directory(playlist, tls if is_playlist_encrypted else None) as url,
    ):
        edit_playlist(playlist, r"a\d\.ts", other_url.replace("a.m3u8", r"\g<0>"))
        with pytest.raises(InputError, match="certificate verification failed"):
            read_url(url)


def test_https_playlist_rejects_http_segments(tmp_path, tls):
    playlist = write_playlist(tmp_path)
    with serve_directory(playlist) as other_url, serve_directory(playlist, tls) as url:
        edit_playlist(playlist, r"a\d\.ts", other_url.replace("a.m3u8", r"\g<0>"))
        with pytest.raises(InputError, match="scheme 'http'"):
            read_url(url)


def test_playlist_rejects_file_urls(tmp_path):
    playlist = write_playlist(tmp_path)
    edit_playlist(playlist, r"a\d\.ts", rf"{tmp_path.as_uri()}/\g<0>")
    with serve_directory(playlist) as url, pytest.raises(InputError, match="cannot be opened"):
        read_url(url)


@pytest.mark.parametrize("has_outage", [False, True])
def test_live_hls_yields_every_frame_once_and_ends_with_its_playlist(tmp_path, has_outage):
    playlist = write_playlist(tmp_path)
    complete_playlist = playlist.read_text()
    playlist.write_text(complete_playlist[: complete_playlist.index("a2.ts\n")] + "a2.ts\n")
    requests = []

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            if self.path == "/a.m3u8" and "/a2.ts" in requests:
                playlist.write_text(complete_playlist)
                if has_outage and "outage" not in requests:
                    requests.append("outage")
                    return self.send_error(503)
            return super().do_GET()

    with serve_directory(playlist, handler=Handler) as url:
        numbers, footage = read_url(url, delay=0.005)
    assert (numbers, footage.decoded, footage.problem) == (list(range(50)), 50, None)
    assert requests.count("/a2.ts") == 1 + has_outage
