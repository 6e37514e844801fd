"""Data types and arithmetic that every layer shares. NumPy only: no PyTorch, ONNX or TensorRT."""
