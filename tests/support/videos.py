"""Writing and serving small videos whose frames encode their frame numbers."""

import threading
from contextlib import contextmanager
from fractions import Fraction
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import av
import numpy as np

from exporter.core.synthetic_images import make_synthetic_image
from exporter.data.frames import Footage
from exporter.data.video import read_video

FRAME_SIZE, _BIT_COUNT = (96, 128), 16


def make_numbered_frame(number, size=FRAME_SIZE):
    """Return a synthetic image with `number` encoded in binary as black and white squares along the top edge."""
    image = np.roll(make_synthetic_image(3, size), number, axis=1)
    bits = (number >> np.arange(_BIT_COUNT)) & 1
    image[:8, : 8 * _BIT_COUNT] = (255 * bits).repeat(8)[None, : size[1], None]
    return image


def read_frame_number(image):
    return int(((image[4, 4 : 8 * _BIT_COUNT : 8].mean(axis=1) > 127) << np.arange(_BIT_COUNT)).sum())


def read_frame_numbers(path, stride=1):
    """Return the number encoded in each frame, and the footage."""
    footage = Footage(path.name)
    return [read_frame_number(frame.to_image()) for frame in read_video(path, stride, footage)], footage


def write_video(
    path, frames, *, codec="libx264", sound=0, has_data_track=False, turn=None, times=None, aspect_ratio=None, **options
):
    """Encode `frames` (images, or a frame count) at 25 FPS, or at the timestamps `times` in milliseconds.

    `sound` is the duration in seconds of an audio track, which comes first. `turn` is (degrees, is_mirrored).
    """
    frames = map(make_numbered_frame, range(frames)) if isinstance(frames, int) else frames
    with av.open(str(path), "w", container_options=options) as container:
        audio_stream = container.add_stream("aac", 8000, layout="mono") if sound else None
        data_stream = container.add_data_stream("bin_data") if has_data_track else None
        stream = container.add_stream(codec, 25, {"g": "10"})
        stream.codec_context.time_base = time_base = Fraction(1, 1000) if times else Fraction(1, 25)
        if aspect_ratio:
            stream.codec_context.sample_aspect_ratio = aspect_ratio
        if turn:
            stream.set_display_rotation(*turn[:1], hflip=turn[1])
        for index, image in enumerate(frames):
            if not index:
                stream.codec_context.height, stream.codec_context.width = image.shape[:2]
                stream.codec_context.pix_fmt = "yuv444p" if image.shape[0] % 2 else "yuv420p"
            frame = av.VideoFrame.from_ndarray(image, "bgr24")
            frame.pts, frame.time_base = times[index] if times else index, time_base
            container.mux(stream.encode(frame))
            if data_stream:
                packet = av.Packet(b"telemetry")
                packet.stream, packet.time_base, packet.pts, packet.dts = data_stream, time_base, index, index
                container.mux(packet)
        container.mux(stream.encode())
        if audio_stream:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * sound), np.float32), "fltp", "mono")
            silence.sample_rate, silence.pts = 8000, 0
            container.mux([*audio_stream.encode(silence), *audio_stream.encode()])
    return path


def write_color_video(path, yuv, matrix, full_range=False):
    """Write two frames of the color `yuv`, tagged with the H.273 color matrix `matrix`."""
    planes = np.repeat(np.array(yuv, np.uint8), [64, 16, 16])[:, None].repeat(64, axis=1)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libvpx-vp9" if path.suffix == ".webm" else "libx264", 25)
        codec = stream.codec_context
        codec.width, codec.height, codec.colorspace, codec.color_range = 64, 64, matrix, 1 + full_range
        for frame in (*(av.VideoFrame.from_ndarray(planes, "yuv420p") for _ in range(2)), None):
            container.mux(stream.encode(frame))
    return path


@contextmanager
def serve_directory(path, tls=None, handler=SimpleHTTPRequestHandler):
    """Serve the directory of `path` on loopback, and yield the URL of `path`. `tls` is a server SSL context."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(handler, directory=path.parent)) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}/{path.name}"
        finally:
            server.shutdown()
