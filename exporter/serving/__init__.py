"""Files for Triton Inference Server and DeepStream, and the code that runs inside Triton."""
