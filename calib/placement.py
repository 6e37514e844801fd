"""Quantizer placement, derived from the network's structure.

A site is a tensor that convolutions read. It is INT8 or float for all of them, because a tensor that is needed in both
forms costs an extra kernel. Data movement operations stay in INT8 when the sites on both sides share one scale:
TensorRT then propagates the quantizer backward through them. The quantizer must not be written there explicitly,
because ONNX Runtime then fuses the concatenation into an operator that rejects FP16.

The halves of a channel split are separate sites with their own scales, so the caller must split the convolution in
front of it. Attention's products and softmax read no site, and stay float.
"""

import operator
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor, fx, nn

_WEIGHTED_LAYER_TYPES = (nn.Conv2d, nn.ConvTranspose2d, nn.Linear)


class NetworkStructure:
    def __init__(self, model: fx.GraphModule, example: Tensor) -> None:
        """Analyze `model` and modify it in place. It returns a list of tensors; `example` is one image's input."""
        for layer in model.modules():
            if hasattr(layer, "inplace"):
                layer.inplace = False  # type: ignore[assignment]
            if isinstance(layer, nn.Conv2d) and layer.bias is None:
                layer.bias = nn.Parameter(torch.zeros(layer.out_channels))
        model.requires_grad_(False).to(example.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        for node in model.graph.nodes:
            if node.op == "call_module" and isinstance(model.get_submodule(node.target), nn.Identity):
                node.replace_all_uses_with(node.args[0])
                model.graph.erase_node(node)
        model.recompile()
        self.model = model
        self.nodes: list[fx.Node] = list(self.model.graph.nodes)
        interpreter = fx.Interpreter(self.model, garbage_collect_values=False)
        interpreter.run(example)
        self.last_consumer = {source: node for node in self.nodes for source in node.all_input_nodes}
        self.element_counts = {
            node: value.numel() for node, value in interpreter.env.items() if isinstance(value, Tensor)
        }
        self.multiply_adds: dict[fx.Node, int] = {
            node: self.element_counts[node.all_input_nodes[0] if isinstance(layer, nn.ConvTranspose2d) else node]
            * layer.weight[0].numel()
            for node in self.nodes
            if isinstance(layer := self.get_layer(node), _WEIGHTED_LAYER_TYPES)
        }
        self.convolutions = [node for node in self.nodes if isinstance(self.get_layer(node), nn.Conv2d)]
        self.sites: dict[fx.Node, list[fx.Node]] = {}
        """Maps a site to the convolutions that read it. The last convolutions before the outputs stay float, and so
        do depthwise ones: they have few multiply-adds, and no sum over channels averages out their rounding."""
        head_convolutions = self._find_last_convolutions()
        for node in self.convolutions:
            if node not in head_convolutions and not self._is_depthwise(node):
                self.sites.setdefault(node.all_input_nodes[0], []).append(node)

    def get_layer(self, node: fx.Node) -> Any:
        return self.model.get_submodule(str(node.target)) if node.op == "call_module" else None

    def compute_mac_fraction(self, sites: Iterable[fx.Node]) -> float:
        """Return the fraction of all multiply-adds that belongs to the convolutions at `sites`."""
        site_multiply_adds = sum(self.multiply_adds[node] for site in sites for node in self.sites[site])
        return site_multiply_adds / sum(self.multiply_adds.values())

    def count_peak_activations(self) -> int:
        """Return the maximum number of activation elements that are live at once for one image."""
        live_nodes: set[fx.Node] = set()
        peak_count = 0
        for node in self.nodes:
            live_nodes = {
                live_node for live_node in (*live_nodes, node) if self.last_consumer.get(live_node, node) is not node
            }
            peak_count = max(peak_count, sum(self.element_counts.get(live_node, 0) for live_node in live_nodes))
        return peak_count

    def find_consumers(self, site: fx.Node) -> list[fx.Node]:
        """Return the convolutions at `site` and the residual additions that read it.

        An addition fuses with its branch only if the skip connection is INT8.
        """
        return [*self.sites[site], *(user for user in site.users if user.target is operator.add)]

    def find_scale_groups(self, sites: Collection[fx.Node]) -> list[list[fx.Node]]:
        """Partition `sites` into groups that must share one scale."""
        groups_by_node: dict[fx.Node, list[fx.Node]] = {}
        for node in reversed(self.nodes):
            movement_users = [user for user in node.users if user in groups_by_node and self._is_data_movement(user)]
            if movement_users or node in sites:
                members = list(
                    dict.fromkeys([node, *(member for user in movement_users for member in groups_by_node[user])])
                )
                groups_by_node.update(dict.fromkeys(members, members))
        unique_groups = {id(members): members for members in groups_by_node.values()}
        return [[node for node in members if node in sites] for members in unique_groups.values()]

    def _is_depthwise(self, node: fx.Node) -> bool:
        layer = self.get_layer(node)
        return bool(layer.groups == layer.in_channels > 1)

    def _is_data_movement(self, node: fx.Node) -> bool:
        layer = self.get_layer(node)
        return (
            node.target is torch.cat
            or (node.target is operator.getitem and isinstance(node.args[1], tuple))
            or isinstance(layer, nn.MaxPool2d | nn.ZeroPad2d)
            or (isinstance(layer, nn.Upsample) and layer.mode == "nearest")
        )

    def _find_last_convolutions(self) -> set[fx.Node]:
        reached = {self.nodes[-1]}
        for node in reversed(self.nodes):
            if node in reached and node not in self.multiply_adds:
                reached.update(node.all_input_nodes)
        return reached.intersection(self.convolutions)
