"""Reads an ONNX network as layers. Every tensor is held as affine functions of the variables.

Constants, and operators that only move entries about, are run by the onnx package's reference implementation: the
latter on the numbers of the entries. Every maximum is written max(a, b) = a + relu(b − a).
"""

import inspect
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from scipy import sparse

from sepbench_checker.files import NotReplayable, Unreadable
from sepbench_checker.program import Layer
from sepbench_checker.rounding import MAX_TERMS, Array

MOVES = "Expand Flatten Gather Identity Reshape Slice Split Squeeze Tile Transpose Unsqueeze".split()  # noqa: SIM905
UNFOLDED = ("If", "Loop", "Scan", "Random", "Bernoulli", "Multinomial", "Dropout", "Softmax", "LogSoftmax", "Hardmax")
"""Not run on constants: they may read other tensors, draw at random, or mean something else in an older opset."""
FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE)


@dataclass(frozen=True)
class Form:
    """Entry i is row `ids[i]` of `matrix` times (1, v). Row 0 is zero, and `size` is as in `Layer`."""

    ids: Array
    matrix: Any
    size: Any


class Reader:
    """The `layers` of a model. Each method `_Name` reads that operator, and its keywords are the attributes it knows.

    The last layer holds the outputs, and the input again if `echo` is set. If only the `order` of the outputs matters,
    a last softmax is left out.
    """

    def __init__(self, model: Any, *, echo: bool = False, order: bool = False) -> None:
        graph, self.opsets = model.graph, {each.domain: each.version for each in model.opset_import}
        values: dict[str, Any] = {"": None} | {
            each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer
        }
        (source,) = (each for each in graph.input if each.name not in values)
        if source.type.tensor_type.elem_type not in FLOATS:
            raise NotReplayable("the checker has no rule for an input that is neither float32 nor float64")
        shape = [max(side.dim_value, 1) for side in source.type.tensor_type.shape.dim]
        self.layers: list[Layer] = []
        self.width = self.terms = 1
        values[source.name] = self._variables(shape)
        self.dimension, wanted, nodes = self.width - 1, {each.name for each in graph.output}, list[Any]()
        for node in reversed(graph.node):
            if wanted & {*node.output} - {""}:
                wanted, nodes = wanted | {*node.input}, [node, *nodes]
        for node in nodes:
            self.name, self.last = node.output[0], order and node is nodes[-1] and len(graph.output) == 1
            values.update(zip(node.output, self._read(node, [values[name] for name in node.input]), strict=False))
        outputs, whole = self._joined(*(values[each.name] for each in [*graph.output, *[source] * echo]))
        self._layer("", replace(whole, ids=np.concatenate([each.ravel() for each in outputs])))

    def _read(self, node: Any, inputs: list[Any]) -> list[Any]:
        self.kind = kind = node.op_type
        options = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
        varies, training = [isinstance(each, Form) for each in inputs], "Norm" in kind and any(node.output[1:])
        self._only(node.domain in ("", "ai.onnx") and not training)
        if not any(varies) or kind in ("Shape", "Size"):
            self._only(not kind.startswith(UNFOLDED))
            return self._run(node, [each.ids if isinstance(each, Form) else each for each in inputs], options)
        if kind == "Concat":
            ids, whole = self._joined(*inputs)
            return [replace(whole, ids=self._run(node, ids, options)[0])]
        zero_pad = kind == "Pad" and not options.get("value") and not np.any(inputs[2:3])
        nearest = kind in ("Resize", "Upsample") and options.get("mode", b"nearest") == b"nearest"
        if (kind in MOVES or zero_pad or nearest) and not any(varies[1:]):
            moved = self._run(node, [(ids := inputs[0].ids).astype(float), *inputs[1:]], options)
            self._only(not nearest or _repeats(ids, moved[0], [*inputs[1:], options.get("scales")]))
            return [replace(inputs[0], ids=each.astype(int)) for each in moved]
        try:
            inspect.signature(rule := getattr(self, f"_{kind}")).bind(*inputs, **options)
        except (AttributeError, TypeError):
            raise NotReplayable(f"the checker has no rule for {kind}, with the attributes {sorted(options)}") from None
        return [rule(*inputs, **options)]

    def _run(self, node: Any, inputs: list[Any], options: dict[str, Any]) -> list[Array]:
        """The reference takes a node outside a graph for one of the latest opset, and old axes one at a time."""
        if self.kind in ("Squeeze", "Unsqueeze") and options.get("axes"):
            return [(np.squeeze if self.kind == "Squeeze" else np.expand_dims)(inputs[0], tuple(options["axes"]))]
        feeds = {name: each for name, each in zip(node.input, inputs, strict=True) if name}
        graph = onnx.GraphProto(node=[node], output=[onnx.ValueInfoProto(name=name) for name in node.output])
        found = [np.asarray(each) for each in ReferenceEvaluator(graph, opsets=self.opsets).run(None, feeds)]
        self._only(
            self.kind != "Slice" or found[0].size or np.all(np.greater(inputs[4:], 0))
        )  # It clamps as NumPy does.
        return found

    def _only(self, implemented: object) -> None:
        if not implemented:
            raise NotReplayable(f"the checker has no rule for {self.kind} as it is used for {self.name!r}")

    def _variables(self, shape: Any) -> Form:
        count, first = int(np.prod(shape)), self.width
        self.width, self.terms = first + count, self.terms + count
        matrix = sparse.csr_array(
            (np.ones(count), first + np.arange(count), [0, *range(count + 1)]), (count + 1, self.width)
        )
        return Form(np.arange(1, count + 1).reshape(shape), matrix, matrix)

    def _joined(self, *operands: Any) -> tuple[list[Array], Form]:
        """The operands' entries as rows of one form."""
        ids, matrices, sizes = [], list[Any](), list[Any]()
        for each in operands:
            if not isinstance(each, Form):
                column = sparse.csr_array(np.append(0.0, each)[:, None])
                each = Form(np.arange(1, np.size(each) + 1).reshape(np.shape(each)), column, abs(column))
            ids.append(each.ids + sum(matrix.shape[0] for matrix in matrices))
            for old, new in ((each.matrix, matrices), (each.size, sizes)):
                new.append(sparse.csr_array((old.data, old.indices, old.indptr), (old.shape[0], self.width)))
        return ids, Form(ids[0], sparse.vstack(matrices, "csr"), sparse.vstack(sizes, "csr"))

    def _sums(self, form: Form, ids: Array, weights: Any) -> Form:
        """Σ `weights`·(the rows `ids`) along the last axis."""
        self._only(isinstance(form, Form) and not isinstance(weights, Form))
        ids, weights = np.broadcast_arrays(ids, np.asarray(weights, float))
        count, each = ids[..., 0].size, ids.shape[-1]
        self.terms += each + 8
        starts = np.arange(-1, count + 1).clip(0) * each
        # The sizes are taken first: SciPy would add up the weights of an entry that is named twice.
        size, rows = (
            sparse.csr_array((w.flatten(), ids.flatten(), starts), (count + 1, form.matrix.shape[0]))
            for w in (abs(weights), weights)
        )
        return Form(np.arange(1, count + 1).reshape(ids.shape[:-1]), rows @ form.matrix, size @ form.size)

    def _mixed(self, *terms: tuple[Any, Any]) -> Form:
        """Σ weight·operand, with broadcasting."""
        self._only(not any(isinstance(weight, Form) for weight, _ in terms))
        ids, whole = self._joined(*(operand for _, operand in terms))
        weights = np.stack(np.broadcast_arrays(*(np.asarray(weight, float) for weight, _ in terms)), -1)
        return self._sums(whole, np.stack(np.broadcast_arrays(*ids), -1), weights)

    def _layer(self, function: str, z: Form) -> Form:
        if self.terms + z.ids.size > MAX_TERMS:
            raise NotReplayable("the network is too large for the checker's bound on rounding")
        (ids,), whole = self._joined(z)
        matrix, size = whole.matrix[ids.ravel()], whole.size[ids.ravel()]
        parts = (matrix[:, 1:], size[:, 1:], matrix[:, :1].toarray(), size[:, :1].toarray())
        self.layers.append(Layer.of(function, self.width - 1, *parts))
        return self._variables(ids.shape)

    def _Relu(self, x: Form) -> Form:
        return self._layer("Relu", x)

    def _Sigmoid(self, x: Form) -> Form:
        return self._layer("Sigmoid", x)

    def _Tanh(self, x: Form) -> Form:
        return self._layer("Tanh", x)

    def _PRelu(self, x: Form, slope: Any) -> Form:
        self._only(not isinstance(slope, Form) and (np.size(slope) == 1 or self.opsets.get("", 0) > 6))
        return self._mixed((slope, x), (1, positive := self._Relu(x)), (-slope, positive))

    def _LeakyRelu(self, x: Form, *, alpha: float = float(np.float32(0.01))) -> Form:
        return self._PRelu(x, alpha)

    def _Abs(self, x: Form) -> Form:
        return self._PRelu(x, -1)

    def _Max(self, *terms: Any, sign: int = 1) -> Form:
        extreme: Form = reduce(
            lambda a, b: self._mixed((1, a), (sign, self._Relu(self._mixed((sign, b), (-sign, a))))), terms
        )
        return extreme

    def _Min(self, *terms: Any) -> Form:
        return self._Max(*terms, sign=-1)

    def _Clip(self, x: Form, min: Any = None, max: Any = None) -> Form:
        x = x if min is None else self._Max(x, min)
        return x if max is None else self._Min(x, max)

    def _Add(self, a: Any, b: Any) -> Form:
        return self._mixed((1, a), (1, b))

    def _Sum(self, *terms: Any) -> Form:
        return self._mixed(*((1, each) for each in terms))

    def _Sub(self, a: Any, b: Any) -> Form:
        return self._mixed((1, a), (-1, b))

    def _Neg(self, x: Form) -> Form:
        return self._mixed((-1, x))

    def _Mul(self, a: Any, b: Any) -> Form:
        return self._mixed((b, a) if isinstance(a, Form) else (a, b))

    def _Div(self, a: Form, b: Array) -> Form:
        self._only(not isinstance(b, Form) and b.all())
        return self._mixed((1 / b.astype(float), a))

    def _Cast(self, x: Form, *, to: int, saturate: int = 1) -> Form:
        self._only(to in FLOATS)
        return x

    def _Dropout(self, x: Form, ratio: Any = 0, training: Any = None, *, seed: int = 0) -> Form:
        self._only(not training and self.opsets.get("", 0) > 6)
        return x

    def _Softmax(self, x: Form, *, axis: int = -1) -> Form:
        self._only(self.last and x.ids.shape[axis] == x.ids.size and x.ids.ndim == 2)
        return x

    _LogSoftmax = _Softmax

    def _MatMul(self, a: Any, b: Any) -> Form:
        self._only(isinstance(a, Form) != isinstance(b, Form))
        left, right = (each.ids if isinstance(each, Form) else each for each in (a, b))
        if right.ndim > 1:
            left, right = left[..., None, :], right.swapaxes(-1, -2)
            right = right[..., None, :, :] if left.ndim > 2 else right
        return self._sums(a, left, right) if isinstance(a, Form) else self._sums(b, right, left)

    def _Gemm(
        self, a: Any, b: Any, c: Any = None, *, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
    ) -> Form:
        a, b = (
            x if not turn else replace(x, ids=x.ids.T) if isinstance(x, Form) else x.T
            for x, turn in ((a, transA), (b, transB))
        )
        return self._mixed((alpha, self._MatMul(a, b)), (beta, 0.0 if c is None else c))

    def _BatchNormalization(
        self,
        x: Form,
        *given: Any,
        epsilon: float = float(np.float32(1e-5)),
        momentum: float = 0,
        spatial: int = 1,
        training_mode: int = 0,
    ) -> Form:
        self._only(
            spatial
            and not training_mode
            and self.opsets.get("", 0) > 6
            and not any(isinstance(each, Form) for each in given)
        )
        scale, bias, mean, variance = (each.astype(float).reshape(-1, *[1] * (x.ids.ndim - 2)) for each in given)
        self._only((variance >= 0).all() and epsilon > 0)
        return self._mixed((scale / np.sqrt(variance + epsilon), self._Sub(x, mean)), (1, bias))

    def _windows(
        self,
        x: Form,
        kernel: Any,
        *,
        strides: Any = None,
        dilations: Any = None,
        pads: Any = None,
        auto_pad: bytes = b"NOTSET",
        ceil_mode: int = 0,
        storage_order: int = 0,
        **unknown: Any,
    ) -> Array:
        """(batch, channels, *places, *kernel): the entries of each window, with 0 for padding."""
        self._only(isinstance(x, Form) and not (unknown or ceil_mode) and auto_pad in (b"NOTSET", b"VALID"))
        rank, ones = len(kernel), [1] * len(kernel)
        padded = np.pad(x.ids, [(0, 0), (0, 0), *np.reshape(pads or [0] * 2 * rank, (2, rank)).T])
        spans = [(side - 1) * step + 1 for side, step in zip(kernel, dilations or ones, strict=True)]
        windows = np.lib.stride_tricks.sliding_window_view(padded, spans, tuple(range(2, 2 + rank)))
        steps = tuple(slice(None, None, step) for step in [*(strides or ones), *(dilations or ones)])
        return windows[(slice(None), slice(None), *steps)]

    def _Conv(
        self, x: Form, weight: Array, bias: Any = None, *, group: int = 1, kernel_shape: Any = None, **sliding: Any
    ) -> Form:
        self._only(not isinstance(weight, Form) and not isinstance(bias, Form))
        windows, ones = self._windows(x, weight.shape[2:], **sliding), [1] * (weight.ndim - 2)
        grouped = np.moveaxis(windows.reshape(len(windows), group, 1, -1, *windows.shape[2:]), 3, 3 + len(ones))
        ids = grouped.reshape(*grouped.shape[: 3 + len(ones)], -1)
        y = self._sums(x, ids, weight.reshape(group, len(weight) // group, *ones, -1))
        y = replace(y, ids=y.ids.reshape(len(windows), len(weight), *y.ids.shape[3:]))
        return y if bias is None else self._Add(y, bias.reshape(-1, *ones))

    def _AveragePool(self, x: Form, *, kernel_shape: Any, count_include_pad: int = 0, **sliding: Any) -> Form:
        x = self._mixed((1, x))  # So that only padding has the number 0.
        ids = self._windows(x, kernel_shape, **sliding)
        ids = ids.reshape(*ids.shape[: x.ids.ndim], -1)
        return self._sums(x, ids, 1 / ((ids > 0) | bool(count_include_pad)).sum(-1, keepdims=True))

    def _MaxPool(self, x: Form, *, kernel_shape: Any, **sliding: Any) -> Form:
        x = self._mixed((1, x))
        ids = self._windows(x, kernel_shape, **sliding)
        ids = ids.reshape(*ids.shape[: x.ids.ndim], -1)
        self._only(ids.any(-1).all())
        return self._largest(
            replace(x, ids=np.where(ids, ids, np.take_along_axis(ids, (ids > 0).argmax(-1)[..., None], -1)))
        )

    def _largest(self, x: Form) -> Form:
        """Along the last axis, by pairs of neighbours. An odd last entry waits for the next round."""
        while (side := x.ids.shape[-1]) > 1:
            larger = self._Max(replace(x, ids=x.ids[..., : side - 1 : 2]), replace(x, ids=x.ids[..., 1::2]))
            ids, x = self._joined(larger, replace(x, ids=x.ids[..., side - side % 2 :]))
            x = replace(x, ids=np.concatenate(ids, -1))
        return replace(x, ids=x.ids[..., 0])

    def _reduced(self, x: Form, axes: Any, keepdims: int, noop: int, function: Any) -> Form:
        self._only(not noop and not isinstance(axes, Form))
        axes = sorted(
            {int(axis) % x.ids.ndim for axis in (axes if axes is not None and len(axes) else range(x.ids.ndim))}
        )
        ids = np.moveaxis(x.ids, axes, range(-len(axes), 0))
        y = function(replace(x, ids=ids.reshape(*ids.shape[: -len(axes)], -1)))
        return replace(y, ids=np.expand_dims(y.ids, axes) if keepdims else y.ids)  # type: ignore[no-any-return]

    def _ReduceSum(self, x: Form, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Form:
        return self._reduced(x, axes, keepdims, noop_with_empty_axes, lambda x: self._sums(x, x.ids, 1))

    def _ReduceMean(self, x: Form, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Form:
        return self._reduced(
            x, axes, keepdims, noop_with_empty_axes, lambda x: self._sums(x, x.ids, 1 / x.ids.shape[-1])
        )

    def _ReduceMax(self, x: Form, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Form:
        return self._reduced(x, axes, keepdims, noop_with_empty_axes, self._largest)

    def _ReduceMin(self, x: Form, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Form:
        return self._Neg(self._reduced(self._Neg(x), axes, keepdims, noop_with_empty_axes, self._largest))

    def _GlobalAveragePool(self, x: Form) -> Form:
        return self._ReduceMean(x, range(2, x.ids.ndim))

    def _GlobalMaxPool(self, x: Form) -> Form:
        return self._ReduceMax(x, range(2, x.ids.ndim))


def _repeats(ids: Array, resized: Array, settings: list[Any]) -> bool:
    """Whether a resizing only repeats entries. In any other, rounding decides which it takes."""
    for axis, side in enumerate(resized.shape):
        ids = ids.repeat(side // ids.shape[axis], axis)
    return np.array_equal(ids, resized) and not any(np.mod(each, 1).any() for each in settings if each is not None)


def read(data: bytes, *, echo: bool = False, order: bool = False) -> Reader:
    try:
        model = onnx.load_from_string(data)
        tensors = [*model.graph.initializer, *(each.t for node in model.graph.node for each in node.attribute)]
        if any(each.data_location == each.EXTERNAL for each in tensors):
            raise NotReplayable("the network keeps weights in other files, which its digest does not cover")
        return Reader(model, echo=echo, order=order)
    except NotReplayable:
        raise
    except Exception as error:
        raise Unreadable(f"the network cannot be read as ONNX ({type(error).__name__}: {str(error)[:100]})") from None
