"""ONNX files as torch modules, which give gradients and which the torch reader can trace."""

from sepbench_verifiers.graph.onnx.module import OnnxModule
from sepbench_verifiers.graph.onnx.refusal import Untranslatable

__all__ = ["OnnxModule", "Untranslatable"]
