"""What TensorRT would have to add to a quantised graph, read from the ONNX file alone."""

from collections import defaultdict

from exporter.graph.core import Graph

MOVERS = ("Concat", "MaxPool", "Resize", "Slice")


class Audit:
    def __init__(self, model):
        self.graph = Graph.from_model(model)
        self.get_producers, self.users = self.graph.get_producers(), defaultdict(list)
        for node in self.graph.nodes:
            for name in node.input:
                self.users[name].append(node)
        self.quantisers = self.nodes("QuantizeLinear")

    def nodes(self, *kinds):
        return [node for node in self.graph.nodes if node.op_type in kinds]

    def scale(self, tensor):
        """None for a float tensor."""
        node = self.get_producers.get(tensor)
        return self.graph.constants[node.input[1]].tolist() if node and node.op_type == "DequantizeLinear" else None

    def is_int8(self, conv):
        return self.scale(conv.input[0]) is not None and self.scale(conv.input[1]) is not None

    def sources(self, tensor):
        """Where a quantiser ends up once TensorRT has moved it back through joins, pools and upsampling."""
        node = self.get_producers.get(tensor)
        if node is None or node.op_type not in MOVERS:
            return [tensor]
        return [each for name in node.input[: None if node.op_type == "Concat" else 1] for each in self.sources(name)]

    def scales_by_source(self):
        scales = defaultdict(set)
        for node in self.quantisers:
            for source in self.sources(node.input[0]):
                scales[source].add(self.graph.constants[node.input[1]].item())
        return scales

    def mismatches(self):
        """Tensors that are needed with two scales, and float skips around INT8 branches."""
        skips = [add.input[0] for add in self.nodes("Add")]
        return [name for name, scales in self.scales_by_source().items() if len(scales) > 1] + [
            name for name in skips if any(user.op_type == "QuantizeLinear" for user in self.users[name])
        ]

    def conversions(self):
        """Quantised tensors that no INT8 kernel can simply write, since a float layer makes or also reads them."""
        return [
            name
            for name in self.scales_by_source()
            if not self._ends_int8_kernel(name)
            or any(user.op_type not in (*MOVERS, "QuantizeLinear") for user in self.users[name])
        ]

    def _ends_int8_kernel(self, tensor):
        node = self.get_producers.get(tensor)
        if node is None or node.op_type == "Conv":
            return node is not None and self.is_int8(node)
        return node.op_type in ("Add", "Mul") and self._ends_int8_kernel(node.input[node.op_type == "Add"])
