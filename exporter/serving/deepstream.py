"""The model that DeepStream-Yolo's parser reads, with its nvinfer config and labels."""

import hashlib
import shlex

import msgspec
import numpy as np
import onnx

from exporter.core.boxes import Floats
from exporter.core.candidates import filter_rows
from exporter.core.manifest import Manifest
from exporter.core.nms import Thresholds, select_detections
from exporter.core.output_spec import Nms, OutputSpec
from exporter.errors import CheckError, InputError
from exporter.graph.append_nms import ScoreFilter
from exporter.graph.core import Graph, declare_tensor
from exporter.graph.onnx_file import DEEPSTREAM_KEY
from exporter.graph.outputs import OUTPUT
from exporter.graph.top_k_check import append_verified_top_k
from exporter.serving.bundle_source import Bundle, BundleSource, format_label_lines, make_labels_file, render_template
from exporter.serving.nvinfer import RECOMMENDED_TRANSFORM, get_cluster_mode

CONFIG = "config_infer_primary.txt"
CANDIDATES_OUTPUT = "output"


def make_deepstream_bundle(source: BundleSource, batch_size: int) -> Bundle:
    manifest, directory, nms = (
        source.manifest,
        source.get_directory("deepstream"),
        source.manifest.get_default_thresholds(),
    )
    if nms.agnostic_nms:
        raise InputError("DeepStream's NMS is per class, got agnostic_nms=True. Export without --agnostic-nms")
    graph = _make_top_k_graph(source) if manifest.ends_in_top_k else _make_candidates_graph(source)
    model = graph.to_model()
    onnx.helper.set_model_props(model, {DEEPSTREAM_KEY: manifest.to_json()})
    data = bytes(model.SerializeToString())
    name = f"{source.name}-{hashlib.sha256(data).hexdigest()[:8]}.onnx"
    config = render_template(CONFIG, **make_config_values(manifest, name, batch_size))
    notes = ["Its model was compared with the ONNX file. DeepStream was not run; it pads with black. For the cost:"]
    notes.append(f"yolo-parity --weights CHECKPOINT --model {shlex.quote(str(directory / CONFIG))} --data DATA")
    if tuple(format_label_lines(manifest.names)) != manifest.names:
        notes.append("labels.txt cannot hold semicolons, line breaks or blank names, so some names differ there")
    return Bundle(
        "DeepStream", directory, {name: data, CONFIG: config, "labels.txt": make_labels_file(manifest.names)}, notes
    )


def make_config_values(manifest: Manifest, onnx_name: str, batch_size: int) -> dict[str, object]:
    return {
        "model": onnx_name,
        "batch": batch_size,
        "precision": manifest.precision,
        "framing": msgspec.to_builtins(RECOMMENDED_TRANSFORM),
        "classes": len(manifest.names),
        "nms": manifest.get_default_thresholds(),
        "cluster_mode": get_cluster_mode(manifest.outputs),
    }


def to_candidates(rows: Floats, spec: OutputSpec) -> Floats:
    """Convert one image's decoded rows to the parser's rows: corners, confidence and class."""
    if spec.suppression == "top_k":
        detections = select_detections(rows, spec, Thresholds.from_defaults(spec.default_thresholds, conf_thres=0))
        return np.column_stack([detections.xyxy, detections.confidence, detections.class_id]).astype(np.float32)
    candidates = filter_rows(rows, spec, -np.inf)
    candidates = candidates[np.argsort(candidates.row_index)]
    return np.column_stack([candidates.xyxy, candidates.confidence, candidates.class_id]).astype(np.float32)


def _make_top_k_graph(source: BundleSource) -> Graph:
    """The rows of the selection are already the parser's."""
    manifest, network = source.manifest, source.make_network()
    source.verify_model(network.serialize_model(), "DeepStream's model")
    return append_verified_top_k(network, manifest.head, manifest.imgsz).rename_tensor(OUTPUT, CANDIDATES_OUTPUT)


def _make_candidates_graph(source: BundleSource) -> Graph:
    manifest = source.manifest
    score_filter = ScoreFilter(source.make_network(), manifest.outputs, Nms(conf_thres=0))
    class_id = score_filter.add_node("Cast", score_filter.class_id, to=onnx.TensorProto.FLOAT)
    score_filter.graph.add_node(
        "Concat", score_filter.boxes, score_filter.confidence, class_id, axis=2, name=CANDIDATES_OUTPUT
    )
    score_filter.graph.outputs = [
        declare_tensor(CANDIDATES_OUTPUT, ["batch", sum(manifest.head.count_level_rows(manifest.imgsz)), 6])
    ]
    _verify_graph(score_filter.graph, source)
    return score_filter.graph


def _verify_graph(graph: Graph, source: BundleSource) -> None:
    onnx.checker.check_model(graph.serialize_model(), full_check=True)
    probe_graph = graph.copy_graph()
    probe_graph.outputs.append(declare_tensor(OUTPUT, None))
    candidates, rows = source.verify_model(probe_graph.serialize_model(), "DeepStream's model")
    spec = source.manifest.outputs
    if not np.allclose(
        candidates, [to_candidates(image_rows, spec) for image_rows in spec.get_rows(rows)], rtol=1e-6, atol=1e-6
    ):
        raise CheckError("DeepStream's model does not give the best class of each row. Nothing was written")
