"""Frames to detections on an NVIDIA GPU, around a replaceable network stage. Only `torch_network` imports torch."""
