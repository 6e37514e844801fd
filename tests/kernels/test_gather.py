import numpy as np
import pytest

from exporter.core.nms import Thresholds, select_candidates
from exporter.families.anchor_free.output_specs import make_output_spec
from exporter.runtime.gpu.nms_stage import get_row_layout
from trt_plugins import launches

SPEC, THRESHOLDS = make_output_spec("pose", 6, 3), Thresholds(conf_thres=0.9, iou_thres=0.2, max_det=100)
BATCH, ROW_COUNT = 3, 2100


def make_output(dtype):
    """The second image has no candidate, and the third a NaN."""
    output = np.random.default_rng(0).random((BATCH, 12, ROW_COUNT))
    output[:, :4] *= 100
    output[1, 4:6], output[2, 4, 7] = 0, np.nan
    return output.astype(dtype)


def gather_rows(executor, output, suppresses):
    def allocate(*shape):
        return executor.put(np.full((BATCH, *shape), -7, np.int32))

    layout, address, dtype = get_row_layout(SPEC, output.shape), executor.put(output), output.dtype.name
    candidates = launches.CandidateBuffers(*(allocate(ROW_COUNT, count) for count in (4, 1, 1, 1)))
    capacity = THRESHOLDS.max_det if suppresses else ROW_COUNT
    selection = launches.RowSelection(capacity, allocate(), allocate(capacity))
    buffers = launches.DetectionBuffers(
        selection.counts, allocate(capacity, 4), allocate(capacity), selection.row_indices
    )
    gathered = np.full((BATCH, capacity, 12), -7, np.float32)
    gathered_address, class_mask = executor.put(gathered), executor.put(np.ones(2, bool))
    executor.launch(
        launches.make_score_launch(address, BATCH, dtype, layout, class_mask, THRESHOLDS.conf_thres, candidates)
    )
    executor.launch(
        launches.make_nms_launch(
            candidates, BATCH, ROW_COUNT, capacity, THRESHOLDS.iou_thres, False, buffers, writes_rows=True
        )
        if suppresses
        else launches.make_list_launch(candidates, BATCH, selection)
    )
    executor.launch(launches.make_gather_launch(address, BATCH, dtype, layout, selection, gathered_address))
    return executor.get(selection.counts, np.zeros(BATCH, np.int32)), executor.get(gathered_address, gathered)


@pytest.mark.parametrize(("dtype", "suppresses"), [(np.float32, True), (np.float16, False)])
def test_gathers_the_kept_rows_or_every_candidate(executor, dtype, suppresses):
    output = make_output(dtype)
    counts, gathered = gather_rows(executor(), output, suppresses)
    columns = output[0].astype(np.float32)
    indices = np.flatnonzero(columns[4:6].max(axis=0) > np.float32(THRESHOLDS.conf_thres))
    if suppresses:
        indices = select_candidates(SPEC.get_rows(columns), SPEC, THRESHOLDS).row_index
    assert counts.tolist() == [len(indices), 0, -1] and len(indices) > 20
    np.testing.assert_array_equal(gathered[0, : len(indices)], columns.T[indices])
    assert (gathered[0, len(indices) :] == -7).all() and (gathered[1:] == -7).all()
