"""Turns the chains that ONNX Runtime's quantizer writes back into products of floats.

`quantize_dynamic` rounds a whole activation to bytes with one scale, multiplies integers, and
scales the sums. The int8 product does the same with a scale and a zero point for each row. That is
finer, keeps the rows of a batch apart, and needs no passes of its own.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from .graph import Graph, Node

# The operator on floats, and the axis of the weights' zero points.
_FLOAT_FORMS = {"MatMulInteger": ("MatMul", -1), "ConvInteger": ("Conv", 0)}
_PRODUCTS = "MatMul", "Gemm", "Conv", "ConvTranspose"


def lifted(graph: Graph) -> tuple[Graph, dict[str, str]]:
    """An equal graph but for rounding, and the precision that some of its products start in."""
    if not any("QuantizeLinear" in node.operator for node in graph.nodes):
        return graph, {}
    lifter = _Lifter(graph)
    nodes = [made for node in graph.nodes for made in lifter.nodes_for(node)]
    return graph._replace(nodes=nodes, constants=lifter.constants), lifter.precisions


class _Lifter:
    def __init__(self, graph: Graph) -> None:
        self.makers = {name: node for node in graph.nodes for name in node.outputs if name}
        self.constants, self.precisions = dict(graph.constants), dict[str, str]()
        self.taken = {
            *self.makers,
            *self.constants,
            *graph.captured,
            *(p.name for p in graph.inputs),
        }

    def maker(self, name: str, *operators: str) -> Node | None:
        node = self.makers.get(name)
        return node if node and node.operator.removeprefix("com.microsoft.") in operators else None

    def is_constant(self, codes: str) -> bool:
        """Weights that were in a Constant node are left for the graph itself to round."""
        rounding = self.maker(codes, "DynamicQuantizeLinear")
        name = rounding.inputs[0] if rounding else codes
        return name in self.constants or self.maker(name, "Constant") is not None

    def new_name(self, like: str) -> str:
        while like in self.taken:
            like += "'"
        self.taken.add(like)
        return like

    def nodes_for(self, node: Node) -> list[Node]:
        if node.operator in _PRODUCTS and all(
            self.maker(x, "DequantizeLinear") for x in node.inputs[:2]
        ):
            self.precisions[node.name] = "int16"  # its input is rounded already, and must stay so
        if node.operator == "com.microsoft.MatMulIntegerToFloat":
            a, b, a_scale, b_scale, a_zero, b_zero, bias = [*node.inputs, "", "", ""][:7]
            if source := self.rounded(a, a_scale, a_zero):
                operator = "com.microsoft.DynamicQuantizeMatMul"
                inputs = [source, b, b_scale, b_zero, bias]
                return [node._replace(operator=operator, inputs=inputs)]
        if node.operator == "Mul" and node.outputs:
            for sums, factor in node.inputs, node.inputs[::-1]:
                if made := list(self.scaled_product(node, sums, factor)):
                    return made
        return [node]

    def rounded(self, codes: str, scale: str, zero: str) -> str | None:
        """The floats from which one DynamicQuantizeLinear has made all three."""
        node = self.maker(codes, "DynamicQuantizeLinear")
        return node.inputs[0] if node and node.outputs == [codes, scale, zero] else None

    def other_factor(self, product: str, factor: str) -> str | None:
        node = self.maker(product, "Mul")
        if node is None or factor not in node.inputs:
            return None
        return node.inputs[1 - node.inputs.index(factor)]

    def scaled_product(self, node: Node, sums: str, factor: str) -> Iterator[Node]:
        """The nodes for Cast(integer product + integer bias) * (x's scale * the weights' scale)."""
        cast = self.maker(sums, "Cast")
        if cast is None or cast.attributes["to"] != 1:
            return
        add = self.maker(cast.inputs[0], "Add")
        product = self.maker(add.inputs[0] if add else cast.inputs[0], *_FLOAT_FORMS)
        rounding = product and self.maker(product.inputs[0], "DynamicQuantizeLinear")
        if not (product and rounding and len(rounding.outputs) == 3):
            return
        codes, weights, zero, weights_zero = [*product.inputs, "", ""][:4]
        x_scale = rounding.outputs[1]
        source, scale = self.rounded(codes, x_scale, zero), self.other_factor(factor, x_scale)
        bias = self.float_bias(add.inputs[1], x_scale, scale) if add and scale else []
        if not (source and scale) or bias is None or not self.is_constant(weights):
            return
        operator, axis = _FLOAT_FORMS[product.operator]
        one, floats, plain, scaled = (self.new_name(node.outputs[0]) for _ in range(4))
        self.constants[one], self.precisions[product.name] = np.ones((), np.float32), "int8"
        inputs = [weights, one, weights_zero]
        yield Node(f"{product.name}'", "DequantizeLinear", inputs, [floats], {"axis": axis})
        yield Node(product.name, operator, [source, floats], [plain], product.attributes)
        yield node._replace(inputs=[plain, scale], outputs=[scaled] if add else node.outputs)
        if add:
            yield from bias
            yield add._replace(inputs=[scaled, bias[-1].outputs[0]], outputs=node.outputs)

    def float_bias(self, name: str, x_scale: str, scale: str) -> list[Node] | None:
        """Early versions add Reshape(Cast(Floor(bias / both scales))) to the integer sums."""
        reshape = self.maker(name, "Reshape")
        cast = self.maker(reshape.inputs[0] if reshape else name, "Cast")
        whole = cast and self.maker(cast.inputs[0], "Floor", "Round")
        quotient = whole and self.maker(whole.inputs[0], "Div")
        if not quotient or self.other_factor(quotient.inputs[1], x_scale) != scale:
            return None
        node = reshape or quotient._replace(operator="Identity", inputs=[""])
        return [
            node._replace(
                inputs=[quotient.inputs[0], *node.inputs[1:]], outputs=[self.new_name(name)]
            )
        ]
