"""Reading and writing ONNX: lowering, FP16, Q/DQ and NMS."""
