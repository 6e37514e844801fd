"""For each flag of upstream's scripts that a command does not take: what to use, or why it is not needed."""

_INFERENCE_FLAGS = {
    "--half": "the precision is the model's own. Export with --fp16, and give that file",
    "--dnn": "choose a runtime with --backend",
    "--augment": "there is no test-time augmentation. For small objects, use --tile",
}
RUN_FLAGS = _INFERENCE_FLAGS | {
    "--data": "the class names are in the model",
    "--view-img": "no window is opened. Open the saved images or video, or use Detections.plot",
    "--save-format": "label files have YOLO's format. For corners in pixels, use --save-csv or --json",
    "--update": "a checkpoint is never modified, and its optimizer state is not loaded",
    "--visualize": "feature maps are not drawn",
}
VAL_FLAGS = _INFERENCE_FLAGS | {
    "--save-txt": "use --save-json, or yolo-run --save-txt",
    "--save-conf": "use --save-json, or yolo-run --save-conf",
    "--save-hybrid": "labels are never mixed into the predictions",
    "--workers": "images are read by the threads that run them. Limit those with --threads",
}
EXPORT_FLAGS = {
    **dict.fromkeys(
        ("--keras", "--optimize", "--per-tensor", "--mlmodel"),
        "it is for TensorFlow, TorchScript or CoreML, which are not exported. Convert the ONNX file instead",
    ),
    "--inplace": "it does not change an exported graph",
    "--verbose": "TensorRT's errors are always shown, and the engine's manifest lists its layers",
    "--topk-per-class": "--nms has one limit for all classes, --max-det",
}
TRAIN_FLAGS = {
    **dict.fromkeys(
        ("--evolve", "--evolve_population", "--resume_evolve"), "there is no search. Give values with --hyp"
    ),
    **dict.fromkeys(
        ("--entity", "--upload_dataset", "--bbox_interval", "--artifact_alias", "--platform-project", "--bucket"),
        "nothing is uploaded. The metrics are in results.csv",
    ),
    **dict.fromkeys(("--ndjson-console", "--ndjson-file"), "the metrics are in results.csv"),
    **dict.fromkeys(("--rect", "--quad"), "batches are square mosaics of --imgsz"),
    "--nosave": "only best.pt and last.pt are written, unless --save-period is given",
    "--noplots": "the only plot is results.png, which is drawn once",
    "--cache": "images are cached in memory by default. Set the limit with --cache-gb",
    "--image-weights": "images are sampled uniformly. To repeat one, list it several times in a list file",
    "--multi-scale": "the input size is fixed. Vary the objects' size with `scale` in --hyp",
    "--sync-bn": "BatchNorm statistics are per process. Use a --batch-size of at least 8 for each",
    "--label-smoothing": "set `label_smoothing` in --hyp",
    "--local_rank": "start the processes with torchrun, which sets each rank",
}
