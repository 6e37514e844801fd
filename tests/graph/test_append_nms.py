import numpy as np
import openvino
import pytest
from onnx import TensorProto

from exporter.core.built_in_nms import NON_FINITE, OUTPUTS, OVERFLOW, unpack_nms_outputs
from exporter.core.nms import Thresholds, select_detections
from exporter.core.output_spec import Nms
from exporter.families.yolov5.head import DETECTION_SPEC
from exporter.graph.append_nms import append_nms, append_nms_plugin
from exporter.graph.core import Graph, declare_tensor, to_float32, to_int64
from exporter.graph.session import Session
from tests.support.executors import PtxExecutor
from tests.support.rows import make_crowd, make_overflow_rows
from trt_plugins import launches


def make_network(classes, opset=17):
    """Its input is its rows."""
    graph = Graph(opset, [declare_tensor("rows", ["batch", "anchors", 5 + classes])])
    graph.outputs = [
        declare_tensor(graph.add_node("Identity", "rows", name="output0"), ["batch", "anchors", 5 + classes])
    ]
    return graph


def on_onnxruntime(graph):
    session = Session(graph.serialize_model())
    return lambda rows: session({"rows": rows})


def on_openvino(graph):
    core = openvino.Core()
    compiled = core.compile_model(core.read_model(graph.serialize_model()), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return lambda rows: compiled(rows).to_tuple()


def assert_exact(outputs, rows, nms, ties_in_order=True):
    for image, (detections, array) in enumerate(zip(unpack_nms_outputs(*outputs), rows, strict=True)):
        expected = select_detections(array, DETECTION_SPEC, Thresholds(**vars(nms)))
        if ties_in_order:
            assert list(detections) == list(expected)
        else:  # and where a tie straddles the last place, either box may get it
            assert detections.confidence.tolist() == expected.confidence.tolist()
            spare = list(select_detections(array, DETECTION_SPEC, Thresholds(**vars(nms) | {"max_det": len(array)})))
            for detection in detections:
                spare.remove(detection)
        assert not any(output[image, len(detections) :].any() for output in outputs[1:])


RUNTIMES = pytest.mark.parametrize("runtime", [on_onnxruntime, on_openvino])


@RUNTIMES
@pytest.mark.parametrize(
    ("classes", "opset", "nms"),
    [
        (3, 17, Nms()),
        (1, 11, Nms(0, 0.3001, 7)),
        (80, 13, Nms(0.5, 0, 300)),
        (4, 21, Nms(0.1, 0.6001, 50, agnostic_nms=True)),
        (2, 17, Nms(1, 1, 1)),
    ],
)
def test_equals_the_reference_at_any_batch_size(runtime, classes, opset, nms):
    run = runtime(append_nms(make_network(classes, opset), DETECTION_SPEC, nms))
    for batch, count in ((1, 3), (4, 700)):
        rows = np.stack([make_crowd(seed, count, classes, field=80) for seed in range(batch)])
        rows[1:2, :, 4] = 0
        outputs = run(rows)
        assert [array.dtype for array in outputs] == [np.int32, np.float32, np.float32, np.int32]
        assert_exact(outputs, rows, nms, ties_in_order=runtime is on_onnxruntime)


@RUNTIMES
def test_candidate_count_is_unlimited_and_nan_is_reported(runtime):
    rows = np.stack([make_overflow_rows(6000)] * 2)
    run = runtime(append_nms(make_network(2), DETECTION_SPEC, Nms()))
    assert_exact(run(rows), rows, Nms())
    rows[1, 77, 4] = np.nan
    assert run(rows)[0].tolist() == [[2], [NON_FINITE]]


def cap_candidates(graph, candidate_limit):
    """As TensorRT's layer is documented to be: only each image's best scores are looked at."""
    position = next(index for index, node in enumerate(graph.nodes) if node.op_type == "NonMaxSuppression")
    node, rest = graph.nodes[position], graph.nodes[position:]
    del graph.nodes[position:]
    best = graph.add_node(
        "TopK", graph.add_node("Reshape", node.input[1], to_int64(0, 1, -1)), to_int64(candidate_limit)
    )
    graph.nodes[-1].output.append("unused")
    below = graph.add_node("Less", node.input[1], graph.add_node("ReduceMin", best, axes=[2]))
    node.input[1] = graph.add_node("Where", below, to_float32(0), node.input[1])
    graph.nodes += rest
    return graph


def test_dropped_candidates_are_reported_as_overflow():
    rows = np.stack([make_overflow_rows(6000)] * 2)
    rows[0, 4000:, 4] = 0
    capped_graph = cap_candidates(append_nms(make_network(2), DETECTION_SPEC, Nms()), 5000)
    assert on_onnxruntime(capped_graph)(rows)[0].tolist() == [
        [2],
        [OVERFLOW],
    ]
    full = Nms(max_det=1)  # what was left out could not have been kept
    assert_exact(
        on_onnxruntime(cap_candidates(append_nms(make_network(2), DETECTION_SPEC, full), 5000))(rows), rows, full
    )


def test_plugins_inputs_give_the_reference_in_its_kernel():
    nms, rows = Nms(max_det=30), np.stack([make_crowd(seed, 90, 3, field=30) for seed in range(3)])
    rows[2, 5, 0] = np.nan
    graph = append_nms_plugin(make_network(3), DETECTION_SPEC, nms)
    node = graph.nodes.pop()
    assert node.output[:4] == list(OUTPUTS)
    graph.outputs = [declare_tensor(name, None, dtype) for name, dtype in zip(node.input, "ffi", strict=True)]
    run, outputs = (
        PtxExecutor(),
        [np.empty((3, *shape), dtype) for shape, dtype in zip(((1,), (30, 4), (30,), (30,)), "iffi", strict=True)],
    )
    candidates = launches.CandidateBuffers(
        *map(run.put, on_onnxruntime(graph)(rows)), run.put(np.zeros((3, 90), np.int32))
    )
    detection_buffers = launches.DetectionBuffers(*map(run.put, outputs))
    run.launch(launches.make_nms_launch(candidates, 3, 90, nms.max_det, nms.iou_thres, False, detection_buffers))
    outputs = list(map(run.get, detection_buffers, outputs))
    assert_exact([array[:2] for array in outputs], rows[:2], nms)
    assert outputs[0][2] == NON_FINITE


@pytest.mark.parametrize("end", [append_nms, append_nms_plugin])
def test_nvidias_builder_takes_everything_around_the_nms_node(end):
    """TensorRT-RTX has neither that node nor plugins, so the node's inputs are made outputs and the reverse."""
    trt = pytest.importorskip("tensorrt_rtx")
    graph = end(make_network(3), DETECTION_SPEC, Nms())
    (node,) = [node for node in graph.nodes if node.op_type in ("NonMaxSuppression", "greedy_nms")]
    graph.nodes.remove(node)
    graph.inputs = [declare_tensor("rows", [2, 1008, 8])]
    if end is append_nms:
        graph.inputs.append(declare_tensor(node.output[0], [7, 3], np.int64))
    else:
        graph.outputs = []
    graph.outputs += [
        declare_tensor(graph.add_node("Cast", name, to=TensorProto.FLOAT), None)
        for name in node.input
        if name not in graph.constants
    ]
    builder = trt.Builder(logger := trt.Logger(trt.Logger.ERROR))
    parsed = builder.create_network()
    parser = trt.OnnxParser(parsed, logger)
    assert parser.parse(graph.serialize_model())
    assert builder.build_serialized_network(parsed, builder.create_builder_config())
