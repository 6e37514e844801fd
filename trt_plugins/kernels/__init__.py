"""The kernels' source. After a change here, run `make kernels`.

Arguments come in the order that a TensorRT plugin passes them: inputs, 32-bit integers, outputs. So a threshold
travels as the bits of its float32. Nothing depends on the model, and one compiled kernel serves every shape.
"""
