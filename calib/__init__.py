"""INT8 for convolutional networks, under TensorRT's rules. It takes a PyTorch model and input tensors."""
