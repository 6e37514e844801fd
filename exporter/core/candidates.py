"""The score filter: from decoded rows to the input of NMS."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from exporter.core.boxes import Floats, Ints
from exporter.core.detections import Detections
from exporter.core.output_spec import BOX_COLUMNS, OutputSpec

_MAX_MULTI_LABEL_CANDIDATES = 30_000


@dataclass(frozen=True, eq=False)
class Candidates:
    """Scored boxes in input pixels, by descending confidence. Equal confidences are in row order."""

    xyxy: Floats
    confidence: Floats
    class_id: Ints
    row_index: Ints
    """The output row of each, from which a task gathers its extra columns."""

    def __getitem__(self, indices: Ints | NDArray[np.bool_]) -> "Candidates":
        return Candidates(*(values[indices] for values in vars(self).values()))

    def to_detections(self) -> Detections:
        return Detections(self.xyxy, self.confidence, self.class_id)


def filter_rows(
    rows: Floats,
    spec: OutputSpec,
    conf_thres: float,
    classes: Sequence[int] | None = None,
    *,
    multi_label: bool = False,
) -> Candidates:
    """Return each row whose confidence is strictly above `conf_thres` and whose class is in `classes`.

    A row has its best class, which of equal scores is the lowest id. With `multi_label`, as mAP needs, it is a
    candidate once for every class above the threshold, and only the 30,000 most confident are returned.
    """
    (row_index,) = np.nonzero(spec.get_confidence_bound(rows) > conf_thres)
    rows = rows[row_index]
    scores = spec.get_class_scores(rows)
    if not multi_label:
        best_class = scores.argmax(axis=1)
        scores = scores[np.arange(len(rows)), best_class, None]
    scores = spec.compute_confidence(rows, scores)
    index, column = np.nonzero(scores > conf_thres)
    confidence = scores[index, column]
    class_id = column if multi_label else best_class[index]
    if spec.score_rule == "class_index":
        class_id = spec.read_class_ids(rows[index])
    order = np.argsort(-confidence, kind="stable")[: _MAX_MULTI_LABEL_CANDIDATES if multi_label else None]
    if classes is not None:
        order = order[np.isin(class_id[order], classes)]
    index = index[order]
    return Candidates(
        spec.get_corners(rows[:, BOX_COLUMNS][index]), confidence[order], class_id[order], row_index[index]
    )
