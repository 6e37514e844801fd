"""Tasks: what a network predicts. Each is loaded through `exporter.core.registry`."""
