"""Convert a trained model to ONNX, OpenVINO or INT8."""
