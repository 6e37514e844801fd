"""Backends whose input and output are in host memory: ONNX Runtime, OpenVINO and PyTorch."""
