"""The fast path on the CPU: rewrites of a symbol for oneDNN."""

from splitwire_cloud.mxnet_symbol import SymbolFile, SymbolNode, parse_ints


def fuse_silu(symbol: SymbolFile) -> SymbolFile:
    """Computes x * sigmoid(x) in one pass, as the gradient of softplus at x, given the gradient x.

    MXNet has no SiLU, and no product that works in oneDNN's blocked layout: it copies both factors out
    of that layout, and the next convolution copies the result back. The gradient operator stays in it.
    Only its oneDNN kernel reads x, not softplus(x), so this form is never stored in a bundle.
    """
    nodes = list(symbol.nodes)
    for index, node in enumerate(symbol.nodes):
        if node.op != "broadcast_mul":
            continue
        for x, other in (node.inputs, node.inputs[::-1]):
            gate = symbol.nodes[other[0]]
            is_gate = gate.op == "Activation" and gate.attrs["act_type"] == "sigmoid" and gate.inputs == [x]
            if is_gate and _is_feature_map(symbol.nodes[x[0]]):
                attrs = {"act_type": "softrelu"}
                nodes[index] = SymbolNode(
                    op="_backward_Activation", name=node.name, attrs=attrs, inputs=[x] * 3
                )
    return SymbolFile(nodes=nodes, heads=symbol.heads)


def _is_feature_map(node: SymbolNode) -> bool:
    is_planar = node.op in ("Convolution", "Deconvolution") and len(parse_ints(node.attrs["kernel"])) == 2
    return is_planar or node.op == "BatchNorm"
