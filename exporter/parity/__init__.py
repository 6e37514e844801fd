"""The parity gate: compares an export with its checkpoint and names the stage that fails."""
