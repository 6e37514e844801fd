"""A mock IP camera on loopback: H.264 over RTSP and TCP, with Basic authentication and a fixed frame rate."""

import base64
import contextlib
import re
import socket
import struct
import threading
import time
from fractions import Fraction

import av

from tests.support.videos import FRAME_SIZE, make_numbered_frame

PASSWORD, FRAME_RATE = "s3cr3t-pw", 50
_SDP = "v=0\r\no=- 0 0 IN IP4 127.0.0.1\r\ns=-\r\nt=0 0\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\n"
_ACCEPT_TIMEOUT = 60


class Camera:
    """Serves `connections` in order. Each is the downtime in seconds before it is accepted, and its frame count."""

    def __init__(self, connections, hang=0, tls=None):
        """Start serving. A connection idles for `hang` seconds after its last frame. `tls` is a server SSL context."""
        self._hang = hang
        self._listener = socket.create_server(("127.0.0.1", 0))
        if tls:
            self._listener = tls.wrap_socket(self._listener, server_side=True)
        self._listener.settimeout(_ACCEPT_TIMEOUT)
        self.name = f"{'rtsps' if tls else 'rtsp'}://127.0.0.1:{self._listener.getsockname()[1]}"
        self.url = self.name.replace("//", f"//admin:{PASSWORD}@") + f"/live?token={PASSWORD}"
        self.sent = {}
        """The monotonic send time of each frame, by frame number."""
        threading.Thread(target=self._serve_connections, args=(connections,), daemon=True).start()

    def _serve_connections(self, connections):
        with self._listener, contextlib.suppress(OSError):
            for downtime, frame_count in connections:
                resume_time = time.monotonic() + downtime
                while True:
                    with self._listener.accept()[0] as client, contextlib.suppress(ConnectionError):
                        if time.monotonic() >= resume_time and self._negotiate_session(client):
                            self._send_frames(client, frame_count)
                            time.sleep(self._hang)
                            break

    def _negotiate_session(self, client):
        stream, credentials = client.makefile(), base64.b64encode(f"admin:{PASSWORD}".encode()).decode()
        while request := _read_request(stream):
            method, status, body = request.split()[0], "200 OK", ""
            headers = [re.search("CSeq: .*", request)[0], "Session: 1"]
            if credentials not in request:
                status, method = "401 Unauthorized", None
                headers.append('WWW-Authenticate: Basic realm="camera"')
            elif method == "DESCRIBE":
                body = _SDP
            elif method == "SETUP":
                headers.append("Transport: RTP/AVP/TCP;unicast;interleaved=0-1")
            client.sendall(
                "\r\n".join([f"RTSP/1.0 {status}", *headers, f"Content-Length: {len(body)}", "", body]).encode()
            )
            if method == "PLAY":
                return True
        return False

    def _send_frames(self, client, frame_count):
        codec = av.CodecContext.create("libx264", "w")
        codec.height, codec.width = FRAME_SIZE
        codec.pix_fmt, codec.time_base, codec.options = "yuv420p", Fraction(1, FRAME_RATE), {"tune": "zerolatency"}
        start, sequence = time.monotonic(), 0
        for index in range(frame_count):
            time.sleep(max(0, start + index / FRAME_RATE - time.monotonic()))
            frame = av.VideoFrame.from_ndarray(make_numbered_frame(len(self.sent)), "bgr24")
            frame.pts = index
            (packet,) = codec.encode(frame)
            nal_units = re.split(b"\0?\0\0\1", bytes(packet))[1:]
            self.sent[len(self.sent)] = time.monotonic()
            for nal_unit in nal_units:
                sequence += 1
                header = struct.pack(
                    ">BBHII", 128, 96 + 128 * (nal_unit is nal_units[-1]), sequence, index * 90000 // FRAME_RATE, 1
                )
                client.sendall(struct.pack(">cBH", b"$", 0, len(header + nal_unit)) + header + nal_unit)


def _read_request(stream):
    text = ""
    while (line := stream.readline()).strip():
        text += line
    return text
