"""Networks that are no chain: ONNX graphs, what can be derived of them, and the GPU's own form of them."""
