# Copy this to .github/workflows/, and set the five values under `env`.
name: Release check
on: [push, workflow_dispatch]
permissions:
  contents: read
env:
  WEIGHTS: weights/best.pt
  DATA: data/data.yaml
  MODEL: out/best # out/, then the checkpoint's name without .pt
  BASELINE: weights/deployed.onnx # the model in production, or its val.json
  YOLO_EXPORT: ./yolo-export # where pip finds it: a submodule, or git+URL@COMMIT

jobs:
  cpu:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with: {lfs: true, submodules: true}
      - uses: actions/setup-python@v5
        with: {python-version: "3.12"}
      - uses: actions/cache@v4 # PyTorch's results. They are stored by content, so an old cache is safe
        with:
          path: ~/.cache/yolo-export
          key: parity-${{ github.run_id }}
          restore-keys: parity-
      - run: pip install "$YOLO_EXPORT"
      - run: yolo-export --weights "$WEIGHTS" --fp16 --include onnx --output-dir out
      - run: yolo-parity --weights "$WEIGHTS" --model "$MODEL.onnx" --data "$DATA" --output-dir report
      - if: ${{ !cancelled() && hashFiles('report/parity.md') != '' }}
        run: cat report/parity.md >> "$GITHUB_STEP_SUMMARY"
      - run: yolo-val "$MODEL.onnx" --data "$DATA" --baseline "$BASELINE" --output-dir report
      - if: ${{ !cancelled() && hashFiles('report/val.md') != '' }}
        run: cat report/val.md >> "$GITHUB_STEP_SUMMARY"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with: {name: parity-cpu, path: report}

  gpu:
    needs: cpu
    runs-on: [self-hosted, linux, gpu] # the GPU model that you deploy on
    steps:
      - uses: actions/checkout@v4
        with: {lfs: true, submodules: true}
      - uses: actions/setup-python@v5
        with: {python-version: "3.12"}
      # These wheels are for CUDA 13. With a driver older than 580, install "./yolo-export[tensorrt-cu12]" instead.
      - run: pip install "$YOLO_EXPORT" tensorrt
      - run: yolo-export --weights "$WEIGHTS" --fp16 --include engine --output-dir out
      - run: yolo-parity --weights "$WEIGHTS" --model "$MODEL.engine" --data "$DATA" --output-dir report
      - if: ${{ !cancelled() && hashFiles('report/parity.md') != '' }}
        run: cat report/parity.md >> "$GITHUB_STEP_SUMMARY"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with: {name: parity-gpu, path: report}
