"""The gate for a segmentation model. It adds checks of the raw outputs, the matched masks and mask mAP."""

from collections.abc import Iterator
from dataclasses import replace

from exporter.core.activations import sigmoid
from exporter.core.output_spec import FeatureMap, ImageOutput
from exporter.parity.task_gate import TaskGate


class SegmentationGate(TaskGate):
    """Pixels are pooled over all pairs, since a box edge that crosses a cell can halve a small mask."""

    subject, label_name = "masks", "outline"
    tensor_check = "worst relative error of a mask coefficient or prototype"
    agreement_check, agreement_summary = (
        "share of mask pixels that differ",
        "their masks agree in {:.2%} of pixels (limit {:.1%})",
    )

    def get_agreement_limit(self) -> float:
        return self.limits.mask_error

    def iterate_faults(self, actual: ImageOutput, expected: ImageOutput) -> Iterator[tuple[str, ImageOutput]]:
        assert expected.feature_map and expected.extra_columns is not None
        yield (
            "It applies a sigmoid too many to the mask coefficients",
            replace(expected, extra_columns=sigmoid(expected.extra_columns)),
        )
        prototypes = expected.feature_map.read_window((slice(None), slice(None)))
        for cause, values in (
            ("Its prototypes are transposed: rows and columns are swapped", prototypes.swapaxes(1, 2)),
            ("Its prototypes are transposed: its memory has the channels last", prototypes.transpose(1, 2, 0)),
            ("It applies a sigmoid too many to the prototypes", sigmoid(prototypes)),
        ):
            yield (
                cause,
                replace(
                    expected,
                    feature_map=FeatureMap.from_array(values.reshape(prototypes.shape), expected.feature_map.stride),
                ),
            )
