"""Model families: how a network predicts. Each is loaded through `exporter.core.registry`."""
