"""Rules for ops that compute: by element, by row, as reductions and as products."""

import string
from typing import Any

import tensorflow as tf

from distcore_tensorflow import _private
from distcore_tensorflow.rows.calls import Call, Results, dims, need, row_wise, rule
from distcore_tensorflow.rows.tags import Mark, Rows, rows_of, tagged

_BY_ELEMENT = """
    Abs Acos Acosh Add AddN AddV2 Angle ApproximateEqual AsString Asin Asinh Atan Atan2 Atanh BesselI0
    BesselI0e BesselI1 BesselI1e Betainc BitwiseAnd BitwiseOr BitwiseXor Bucketize Cast Ceil CheckNumerics
    CheckNumericsV2 ClipByValue Complex ComplexAbs Conj Cos Cosh DeepCopy Digamma Div DivNoNan Elu Equal Erf
    Erfc Erfinv Exp Expm1 FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVars Floor FloorDiv FloorMod Greater
    GreaterEqual Identity Igamma Igammac Imag Inv Invert IsFinite IsInf IsNan LeakyRelu LeftShift Less
    LessEqual Lgamma Log Log1p LogicalAnd LogicalNot LogicalOr Maximum Minimum Mod Mul MulNoNan Ndtri Neg
    NextAfter NotEqual OnesLike Polygamma PopulationCount Pow PreventGradient Real RealDiv Reciprocal
    RegexFullMatch RegexReplace Relu Relu6 RightShift Rint Round Rsqrt SelectV2 Selu Sigmoid Sign Sin Sinh
    Snapshot Softplus Softsign Sqrt Square SquaredDifference StaticRegexFullMatch StaticRegexReplace
    StopGradient StringJoin StringLength StringLower StringStrip StringToHashBucket StringToHashBucketFast
    StringToHashBucketStrong StringToNumber StringUpper Sub Tan Tanh TruncateDiv TruncateMod Xdivy Xlog1py
    Xlogy ZerosLike Zeta
"""
_BY_ROW = """
    AdjustContrastv2 AdjustHue AdjustSaturation AvgPool AvgPool3D BatchToSpaceND Conv Conv2D Conv3D
    DepthToSpace DepthwiseConv2dNative Dilation2D ExtractImagePatches ExtractVolumePatches LRN MaxPool
    MaxPool3D MaxPoolV2 ResizeArea ResizeBicubic ResizeBilinear ResizeNearestNeighbor ScaleAndTranslate
    SpaceToBatchND SpaceToDepth
"""
_ALONG_AN_AXIS = "Cumprod Cumsum CumulativeLogsumexp ReverseV2 Roll"
_LAST_DIMS = {
    1: """FFT HSVToRGB IFFT IRFFT LogSoftmax MatrixDiagV3 NthElement RFFT RGBToHSV Softmax TopKV2
        Bitcast DecodeRaw""",
    2: """Cholesky FFT2D IFFT2D IRFFT2D LogMatrixDeterminant MatrixBandPart MatrixDeterminant
        MatrixDiagPartV3 MatrixInverse Qr RFFT2D SelfAdjointEigV2 Svd""",
}
"""The ops that work within that many last dimensions of their first input."""
_TRAILING = {op: count for count, ops in _LAST_DIMS.items() for op in ops.split()}


@rule(_BY_ELEMENT)
def _by_element(call: Call) -> Results:
    is_list = isinstance(call.inputs[0], list)
    tensors = call.inputs[0] if is_list else call.inputs
    if len(tensors) == 1:
        return call.run(call.inputs, rows_of(tensors[0]))
    rank = max(need(tensor.shape.rank) for tensor in tensors)
    lead = next(filter(rows_of, tensors))
    rows = need(rows_of(lead))
    own, dim, parts = lead.shape[rows.dim], rows.dim + rank - lead.shape.rank, []
    for tensor in tensors:
        if (its := dim - rank + tensor.shape.rank) < 0:
            parts.append(call.comm.whole(tensor))
        else:
            parts.append(call.comm.cut(tensor, rows.at(its), own, broadcasts=True))
    padded = next((each for each in map(rows_of, parts) if each and each.real is not None), rows)
    return call.run([parts] if is_list else parts, padded.at(dim))


@rule("Select")
def _select(call: Call) -> Results:
    condition, *branches = call.inputs
    if need(condition.shape.rank) in (0, branches[0].shape.rank):
        return _by_element(call)
    parts, rows = call.cut_alike(call.inputs)  # A vector chooses whole rows.
    need(rows.dim == 0)
    return call.run(parts, rows)


def _channel_dim(call: Call, ndim: int) -> int:
    return 1 if call.attrs.get("data_format") in ("NCHW", b"NCHW") else need(ndim) - 1


row_wise(_BY_ROW, lambda call, dim, ndim: dim == 0)
row_wise(" ".join(_TRAILING), lambda call, dim, ndim: dim < need(ndim) - _TRAILING[call.op])
row_wise("BiasAdd", lambda call, dim, ndim: dim != _channel_dim(call, ndim))
row_wise(_ALONG_AN_AXIS, lambda call, dim, ndim: dim not in dims(call.inputs[-1], ndim))


@rule("InTopKV2 LowerBound SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits UpperBound")
def _by_pairs_of_rows(call: Call) -> Results:
    need(all(rows is None or rows.dim == 0 for rows in map(rows_of, call.inputs)))
    parts, rows = call.cut_alike(call.inputs[:2])
    return call.run_whole_but(dict(enumerate(parts)), rows)


@rule("ImageProjectiveTransformV3")
def _transform_images(call: Call) -> Results:
    images, rows = call.first()
    need(rows.dim == 0)
    transforms = call.comm.cut(call.inputs[1], rows, images.shape[0], broadcasts=True)
    return call.run_whole_but({0: images, 1: transforms}, rows)


@rule("FusedBatchNormV3")
def _normalize(call: Call) -> Results:
    tensor, rows = call.first()
    need(rows.dim == 0 and call.attrs.get("is_training") is False)
    first, *statistics = call.run_whole_but({0: tensor}, None)
    return [tagged(first, rows), *statistics]


@rule("LookupTableFindV2")
def _look_up(call: Call) -> Results:
    return call.run_whole_but({1: call.inputs[1]}, need(rows_of(call.inputs[1])))


@rule("Assert")
def _assert(call: Call) -> Results:
    return call.run_whole_but({1: call.inputs[1]}, None)  # The data is only for the message.


@rule("All Any ArgMax ArgMin EuclideanNorm Max Mean Min Prod Sum")
def _reduce(call: Call) -> Results:
    tensor, rows = call.first()
    axes = sorted(set(dims(call.inputs[1], tensor.shape.rank)))
    keeps = bool(call.attrs.get("keep_dims"))
    if rows.dim not in axes:
        return call.run(call.inputs, rows if keeps else rows.at(rows.dim - sum(a < rows.dim for a in axes)))
    need(not call.op.startswith("Arg"))
    if call.op == "Sum":
        return [call.comm.total(call.run(call.inputs, None)[0])]
    if call.op == "Mean":
        need(not tensor.dtype.is_integer)
        weight = rows.shares[rows.rank] / sum(rows.shares)
        return [call.comm.total(call.run(call.inputs, None)[0] * weight)]
    (partial,) = call.run(call.inputs, Rows.of([1] * len(rows.shares), rows.rank, rows.dim), keep_dims=True)
    (result,) = call.run([call.comm.whole(partial), call.inputs[1]], None, keep_dims=True)
    if call.op in ("Max", "Min") and tensor.dtype.is_floating and _private.is_watched([tensor]):
        result = _shared_by_ties(call, tensor, tf.stop_gradient(result), axes)
    return [tagged(result if keeps or not axes else tf.squeeze(result, axes), Mark.TOTAL)]


def _shared_by_ties(call: Call, tensor: tf.Tensor, extreme: tf.Tensor, axes: list[int]) -> tf.Tensor:
    """Return an extreme whose gradient all elements that reach it share equally, on whichever rank."""
    ties = tf.equal(tensor, extreme) & tf.math.is_finite(tensor)
    zeros = tf.where(ties, tensor - tf.stop_gradient(tensor), tf.zeros_like(tensor))
    both = tf.stack([tf.reduce_sum(t, axes, keepdims=True) for t in (zeros, tf.cast(ties, tensor.dtype))])
    return extreme + tf.math.divide_no_nan(*tf.unstack(call.comm.total(both), 2))


@rule("L2Loss")
def _half_of_squares(call: Call) -> Results:
    return [call.comm.total(call.run(call.inputs, None)[0])]


@rule("ScatterNd UnsortedSegmentSum")
def _sum_segments(call: Call) -> Results:
    need(all(rows is None or rows.dim == 0 for rows in map(rows_of, call.inputs)))
    is_scatter = call.op == "ScatterNd"  # Its indices come first, and their last dimension is a position.
    need(need(call.inputs[not is_scatter].shape.rank) > is_scatter)
    parts, _ = call.cut_alike(call.inputs[:2])
    return [call.comm.total(call.run_whole_but(dict(enumerate(parts)), None)[0])]


@rule("BatchMatMul BatchMatMulV2 BatchMatMulV3 MatMul")
def _multiply_matrices(call: Call) -> Results:
    names = ("transpose_a", "transpose_b") if call.op == "MatMul" else ("adj_x", "adj_y")
    left, right = (call.attrs.get(name) for name in names)
    equation = f"...{'ji' if left else 'ij'},...{'kj' if right else 'jk'}->...ik"
    return _contract(call, call.inputs, equation, lambda parts: parts)


@rule("Einsum")
def _einsum(call: Call) -> Results:
    equation = tf.compat.as_str(call.attrs["equation"])
    return _contract(call, call.inputs[0], equation, lambda parts: [parts])


def _contract(call: Call, tensors: list[tf.Tensor], equation: str, as_inputs: Any) -> Results:
    """Keep one index split, if possible one of the result. Otherwise ranks add up their partial results."""
    operands, result = _spell_out(equation, [need(tensor.shape.rank) for tensor in tensors])
    cuts = [
        (labels[rows.dim], rows, tensor.shape[rows.dim])
        for labels, tensor in zip(operands, tensors, strict=True)
        if (rows := rows_of(tensor))
    ]
    label, rows, own = next((cut for cut in cuts if cut[0] in result), cuts[0])
    need(all(labels.count(label) < 2 for labels in (*operands, result)))
    parts = [
        call.comm.cut(tensor, rows.at(labels.index(label)), own, broadcasts=label not in equation)
        if label in labels
        else call.comm.whole(tensor)
        for labels, tensor in zip(operands, tensors, strict=True)
    ]
    if label in result:
        return call.run(as_inputs(parts), rows.at(result.index(label)))
    return [call.comm.total(call.run(as_inputs(parts), None)[0])]


def _spell_out(equation: str, ranks: list[int]) -> tuple[list[str], str]:
    """Return the labels of the operands and of the result, with unused letters for each ellipsis."""
    inputs, arrow, result = equation.replace(" ", "").partition("->")
    need(bool(arrow))
    operands = inputs.split(",")
    hidden = [
        rank - len(labels) + 3 if "..." in labels else 0 for labels, rank in zip(operands, ranks, strict=True)
    ]
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)[: max(hidden)]
    spelled = [
        labels.replace("...", spare[len(spare) - n :]) for labels, n in zip(operands, hidden, strict=True)
    ]
    need(list(map(len, spelled)) == ranks)
    return spelled, result.replace("...", spare)
