"""Oriented bounding boxes."""
