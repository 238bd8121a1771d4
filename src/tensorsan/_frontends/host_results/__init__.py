"""Records and shadows the results of a comparison as NumPy arrays, for the frontends of JAX and ONNX."""
