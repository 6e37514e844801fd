"""Measuring a model: the evaluation loop, mAP, drift from a reference, and tolerances."""
