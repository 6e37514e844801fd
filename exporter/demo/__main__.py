"""`python -m exporter.demo DIR`."""

from pathlib import Path

import click

from exporter.demo.dataset import write_dataset


@click.command()
@click.argument("directory", type=click.Path(file_okay=False, path_type=Path))
def main(directory: Path) -> None:
    """Write the dataset that the demo model was trained on into DIRECTORY, which must be new or empty."""
    if any(directory.glob("*")):
        raise click.UsageError(f"{directory} is not empty")
    click.echo(write_dataset(directory))


main()
