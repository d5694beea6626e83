"""What stands in for onnxruntime."""
