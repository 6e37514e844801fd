"""Class names as checkpoints and engines store them."""


def parse_stored_names(stored: object) -> tuple[str, ...]:
    """Take a list, or a mapping by class id. Return no names for anything else."""
    if isinstance(stored, dict) and all(str(key).isdecimal() for key in stored):
        stored = [stored[key] for key in sorted(stored, key=int)]
    if not isinstance(stored, list | tuple) or not all(isinstance(name, str | int | float | None) for name in stored):
        return ()
    return tuple(map(str, stored))
