"""Reading a YAML file of settings."""

from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from exporter.data.text import MAX_SETTINGS_BYTES, describe_hidden_characters, read_text
from exporter.errors import InputError

_MAX_NODES = 250_000
_MAX_EXPANDED_SIZE = 2 * MAX_SETTINGS_BYTES


class _LimitedLoader(yaml.BaseLoader):
    """Rejects a document that has too many nodes, or that is too large once its aliases are expanded."""

    def __init__(self, text: str, path: Path) -> None:
        super().__init__(text)
        self._path, self._node_count = path, 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        self._node_count += 1
        if self._node_count > _MAX_NODES:
            raise InputError(f"{self._path}: it has more than {_MAX_NODES:,} values, the limit for a YAML file")
        return super().compose_node(parent, index)

    def construct_document(self, node: yaml.Node) -> Any:
        @cache
        def measure_node(node: yaml.Node) -> int:
            """Return the characters of `node` and its descendants, plus one separator for each."""
            if isinstance(node, yaml.ScalarNode):
                return 1 + len(node.value)
            children = chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value
            return 1 + sum(map(measure_node, children))

        if measure_node(node) > _MAX_EXPANDED_SIZE:
            description = "the document"
            if isinstance(node, yaml.MappingNode):
                key, _ = max(reversed(node.value), key=lambda pair: measure_node(pair[1]))
                description = f"`{key.value[:60]}:`" if isinstance(key, yaml.ScalarNode) else description
            raise InputError(
                f"{self._path}: {description} must be smaller: with its aliases expanded, the file exceeds the "
                f"limit of {_MAX_EXPANDED_SIZE:,} characters"
            )
        return super().construct_document(node)


def read_yaml(path: Path) -> dict[str, Any]:
    """Read a mapping. Scalars stay strings, so that class names such as `no` or `007` are not converted."""
    text = read_text(path, MAX_SETTINGS_BYTES)
    try:
        content = _LimitedLoader(text, path).get_single_data()
    except RecursionError:
        raise InputError(
            f"{path}: not valid YAML (it is nested beyond the recursion limit, or an alias contains itself)"
        ) from None
    except yaml.reader.ReaderError as error:
        raise InputError(f"{path}: not valid YAML ({error.reason} at position {error.position})") from error
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(
            f"{path}:{line}: not valid YAML ({error.problem}){describe_hidden_characters(text.encode())}"
        ) from error
    if not isinstance(content, dict):
        raise InputError(f"{path}: expected lines of `key: value`{describe_hidden_characters(text.encode())}")
    return content
