"""The NMS kernel as a plugin for TensorRT 10.9 and later.

It is ahead-of-time: the builder copies the PTX and the launch's arguments into the plan, so nothing of this package,
and no Python, is needed to run the engine.
"""

import tensorrt as trt
import tensorrt.plugin as trtp

from trt_plugins.catalog import PLUGIN_NAME, PLUGIN_NAMESPACE, SUPPRESS
from trt_plugins.launches import pack_nms_settings


def register_plugin(max_det: int, iou_thres: float, agnostic: bool) -> None:
    """Register the plugin. Call this once per process, before the graph is parsed.

    The plugin takes corners, float32 [batch, rows, 4], confidences that are zero except for candidates, and int32
    classes. It gives the fields of `launches.Kept`, and then its work list, since a plugin gets no workspace.
    """
    name = f"{PLUGIN_NAMESPACE}::{PLUGIN_NAME}"

    # TensorRT reads these functions' argument names and annotations.
    @trtp.register(name)
    def describe_outputs(
        boxes: trtp.TensorDesc, confidence: trtp.TensorDesc, class_id: trtp.TensorDesc
    ) -> tuple[trtp.TensorDesc, trtp.TensorDesc, trtp.TensorDesc, trtp.TensorDesc, trtp.TensorDesc]:
        batch, rows = boxes.shape_expr[0], boxes.shape_expr[1]
        return (
            trtp.from_shape_expr((batch, 1), trt.int32),
            trtp.from_shape_expr((batch, max_det, 4), trt.float32),
            trtp.from_shape_expr((batch, max_det), trt.float32),
            trtp.from_shape_expr((batch, max_det), trt.int32),
            trtp.from_shape_expr((batch, rows), trt.int32),
        )

    @trtp.aot_impl(name)
    def create_launch(
        boxes: trtp.TensorDesc,
        confidence: trtp.TensorDesc,
        class_id: trtp.TensorDesc,
        outputs: tuple[trtp.TensorDesc],
        tactic: int,
    ) -> tuple[bytes, bytes, trtp.KernelLaunchParams, trtp.SymExprs]:
        launch = trtp.KernelLaunchParams()
        launch.grid_x = boxes.shape_expr[0]
        launch.block_x = SUPPRESS.threads
        launch.shared_mem = SUPPRESS.shared_bytes
        scalars = (boxes.shape_expr[1], *pack_nms_settings(max_det, iou_thres, agnostic))
        arguments = trtp.SymIntExprs.from_tuple([trtp.SymInt32(scalar) for scalar in scalars])
        return SUPPRESS.entry.encode(), SUPPRESS.ptx, launch, arguments
