"""Instances as the verification competition states them: an ONNX network and a VNN-LIB property."""
