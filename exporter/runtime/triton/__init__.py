"""A client for models that Triton Inference Server hosts."""
