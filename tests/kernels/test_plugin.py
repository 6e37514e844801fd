"""The plugin's description, against a stand-in for `tensorrt.plugin`. No plan is built."""

import importlib
import re
import sys
from types import SimpleNamespace

import numpy as np

from exporter.core.built_in_nms import unpack_nms_outputs
from exporter.core.nms import Thresholds, select_detections
from exporter.families.yolov5.head import DETECTION_SPEC
from exporter.runtime.gpu.nms_stage import get_row_layout
from tests.support.executors import PtxExecutor
from tests.support.rows import make_crowd
from trt_plugins import launches


def test_plugin_launch_matches_the_reference_nms(monkeypatch):
    functions = []
    plugin = SimpleNamespace(
        register=lambda _: functions.append,
        aot_impl=lambda _: functions.append,
        from_shape_expr=np.zeros,
        KernelLaunchParams=SimpleNamespace,
        SymIntExprs=SimpleNamespace(from_tuple=tuple),
        SymInt32=int,
        SymExprs=tuple,
        TensorDesc=object,
    )
    monkeypatch.setitem(sys.modules, "tensorrt", SimpleNamespace(int32=np.int32, float32=np.float32, plugin=plugin))
    monkeypatch.setitem(sys.modules, "tensorrt.plugin", plugin)
    importlib.import_module("trt_plugins.plugin").register_plugin(max_det=9, iou_thres=0.3, agnostic=True)
    del sys.modules["trt_plugins.plugin"]
    describe, implement = functions

    descriptions = [SimpleNamespace(shape_expr=(2, 50, width)) for width in (4, 1, 1)]
    outputs = describe(*descriptions)
    entry, ptx, launch, scalars = implement(*descriptions, outputs, 0)
    assert re.findall(rb"\.entry (\w+)\(", ptx) == [entry]
    assert re.search(rb"\.(?:reqntid|maxntid) (\d+)", ptx)[1] == str(launch.block_x).encode()
    assert [(output.shape, output.dtype) for output in outputs] == [
        ((2, 1), np.int32),
        ((2, 9, 4), np.float32),
        ((2, 9), np.float32),
        ((2, 9), np.int32),
        ((2, 50), np.int32),
    ]
    kernel = SimpleNamespace(ptx=ptx, shared_bytes=launch.shared_mem)

    run, rows = PtxExecutor(), np.stack([make_crowd(seed, 50, 2, field=20) for seed in range(2)])
    inputs = [run.put(np.zeros(item.shape_expr, np.float32)) for item in descriptions]
    expected, addresses = run.put(np.ones(2, bool)), list(map(run.put, outputs))
    run.launch(
        launches.make_score_launch(
            run.put(rows),
            len(rows),
            "float32",
            get_row_layout(DETECTION_SPEC, rows.shape),
            expected,
            0.25,
            launches.CandidateBuffers(*inputs, 0),
        )
    )
    run.launch(launches.Launch(kernel, (launch.grid_x, 1, 1), (*inputs, *scalars, *addresses)))
    limits = Thresholds(iou_thres=0.3, max_det=9, agnostic_nms=True)
    detections = unpack_nms_outputs(*map(run.get, addresses[:4], outputs))
    assert all(map(len, detections))
    assert list(map(list, detections)) == [list(select_detections(item, DETECTION_SPEC, limits)) for item in rows]
