"""A network's mAP, measured with the same letterbox, decode and NMS as its export."""

import torch

from exporter.core.head import Head
from exporter.core.letterbox import Letterbox, to_tensor
from exporter.core.nms import VALIDATION
from exporter.core.progress import Progress
from exporter.evaluation.loop import Batch, evaluate_samples, postprocess_for_map
from exporter.evaluation.metrics import Accuracy, Matches, compute_accuracy, match_detections
from exporter.model.network import Network
from exporter.training.image_cache import ImageCache


def validate_network(
    network: Network, head: Head, image_cache: ImageCache, batch_size: int, progress: Progress
) -> Accuracy:
    device, input_size = next(network.parameters()).device, (image_cache.image_size, image_cache.image_size)
    fused_network = network.fuse_batch_norm().to(memory_format=torch.channels_last)  # type: ignore[call-overload, unused-ignore]

    def match_batch(batch: Batch) -> list[Matches]:
        tensor = torch.from_numpy(to_tensor(batch.images, input_size)).to(device, memory_format=torch.channels_last)
        with torch.inference_mode():
            values = [value.cpu().numpy() for value in fused_network(tensor)]
        outputs = head.output_spec.read_batch_outputs(head.decode_batch(values, VALIDATION.conf_thres), input_size)
        letterboxes = (Letterbox.from_sizes(image_cache.sizes[index], input_size) for index in batch.indices)
        return [
            match_detections(sample, letterbox.source, postprocess_for_map(output, head, letterbox))
            for sample, letterbox, output in zip(batch.samples, letterboxes, outputs, strict=True)
        ]

    batches = evaluate_samples(
        image_cache.samples, image_cache.__getitem__, match_batch, progress, "Validating", batch_size=batch_size
    )
    return compute_accuracy([matches for batch in batches for matches in batch])
