"""What ops use their operands for, as far as choosing inputs needs to know."""

from __future__ import annotations


def _ops(names: str) -> frozenset[str]:
    return frozenset(names.split())


#: The result holds the elements of the first operand, in another type or shape.
KEEPS_ELEMENTS = _ops("Cast CastLike Expand Flatten Identity Reshape Squeeze Tile Unsqueeze")
#: The result has the shape of the first operand.
KEEPS_SHAPE = _ops("Cast CastLike DequantizeLinear Identity QuantizeLinear")
#: Each element of the result is an element of the first operand.
SELECTS_FROM_FIRST = KEEPS_ELEMENTS | _ops(
    """ArrayFeatureExtractor Compress ConcatFromSequence DepthToSpace Dropout Gather
    GatherElements GatherND GlobalMaxPool MaxPool Optional OptionalGetElement Pad ReduceMax
    ReduceMin SequenceAt Slice SpaceToDepth Split SplitToSequence StringNormalizer TopK
    Transpose Trilu Unique"""
)
#: Each element of the result is an element of some operand, other than a condition.
SELECTS_FROM_ANY = _ops("Concat FeatureVectorizer SequenceConstruct Where")
#: The first operand's value passes through unchanged if it is positive, whole and uniform.
NEARLY_KEEPS = _ops(
    """Abs AveragePool Ceil Floor GlobalAveragePool LeakyRelu ReduceMean ReduceProd ReduceSum
    Relu Round"""
)
ARITHMETIC = _ops("Add Div Mul Neg Sub Sum")
#: The operands are compared, and the result is one of them or is bounded by them.
CLAMPS = _ops("Clip Max Min Mod")
COMPARES = _ops("Equal Greater GreaterOrEqual Less LessOrEqual")
#: The result depends on the operand's shape alone.
READS_SHAPE = _ops("Shape Size")
#: The result counts up along an axis, and so grows with its length.
COUNTS = _ops("CumSum Range")

#: For each op that looks up: (position of the indices, position of the table, the table's axis).
#: An axis given as text is the name of an attribute, which is 0 by default.
LOOKUPS: dict[str, list[tuple[int, int, int | str]]] = {
    "ArrayFeatureExtractor": [(1, 0, -1)],
    "EmbedLayerNormalization": [(0, 2, 0), (1, 4, 0), (8, 3, 0)],
    "Gather": [(1, 0, "axis")],
    "GatherBlockQuantized": [(1, 0, "gather_axis")],
    "GatherElements": [(1, 0, "axis")],
    "GatherND": [(1, 0, "batch_dims")],
    "GroupQueryAttention": [(9, 7, 0)],
    "NegativeLogLikelihoodLoss": [(1, 0, 1)],
    "QEmbedLayerNormalization": [(0, 2, 0), (1, 4, 0)],
    "RotaryEmbedding": [(1, 2, 0), (3, 1, 0)],  # onnxruntime's op, and the standard one
    "Scatter": [(1, 0, "axis")],
    "ScatterElements": [(1, 0, "axis")],
    "ScatterND": [(1, 0, 0)],
    "SoftmaxCrossEntropyLoss": [(1, 0, 1)],
}
#: The operand that is a table with a row for each position in a sequence.
POSITION_TABLES = {
    "EmbedLayerNormalization": 3,
    "GroupQueryAttention": 7,
    "QEmbedLayerNormalization": 3,
    "RotaryEmbedding": 2,
}
#: Attributes, and operands, that a length is measured against.
LENGTH_ATTRIBUTES = {"GroupQueryAttention": "local_window_size", "TopK": "k"}
LENGTH_OPERANDS = {"Slice": (1, 2), "TopK": (1,), "Trilu": (1,)}

#: Attributes that list the values which an op tells apart in its first operand.
CATEGORIES = {
    "CategoryMapper": ("cats_strings", "cats_int64s"),
    "Imputer": ("replaced_value_float", "replaced_value_int64"),
    "LabelEncoder": (
        "keys_strings",
        "keys_int64s",
        "keys_floats",
        "keys_tensor",
        "classes_strings",
    ),
    "NegativeLogLikelihoodLoss": ("ignore_index",),
    "OneHotEncoder": ("cats_strings", "cats_int64s"),
    "SoftmaxCrossEntropyLoss": ("ignore_index",),
    "StringNormalizer": ("stopwords",),
    "TfIdfVectorizer": ("pool_strings", "pool_int64s"),
}
#: Attributes that list the keys which an op looks up in a map.
KEYS = {"DictVectorizer": ("string_vocabulary", "int64_vocabulary")}
#: Attributes that hold the thresholds which an op compares its first operand with.
THRESHOLDS = {
    "Binarizer": ("threshold",),
    "Clip": ("min", "max"),
    "Shrink": ("lambd",),
    "ThresholdedRelu": ("alpha",),
    "TreeEnsemble": ("nodes_splits",),
    "TreeEnsembleClassifier": ("nodes_values", "nodes_values_as_tensor"),
    "TreeEnsembleRegressor": ("nodes_values", "nodes_values_as_tensor"),
}
#: The values that an op tests for.
DETECTS = {"IsInf": (float("inf"), float("-inf")), "IsNaN": (float("nan"),)}
#: Values at which the ways of rounding differ.
TIES = {"Round": (0.5, 1.5, -0.5), "Floor": (1.0, -1.0), "Ceil": (1.0, -1.0)}

#: Operands whose value sets the size of a result or a number of steps, with no upper bound.
SIZING = {
    "AffineGrid": (1,),
    "BlackmanWindow": (0,),
    "CenterCropPad": (1,),
    "ConstantOfShape": (0,),
    "DFT": (1,),
    "Expand": (1,),
    "HammingWindow": (0,),
    "HannWindow": (0,),
    "Loop": (0,),
    "MaxRoiPool": (1,),
    "OneHot": (1,),
    "Pad": (1,),
    "Range": (0, 1, 2),
    "Resize": (1, 2, 3),
    "RoiAlign": (1,),
    "Tile": (1,),
    "Upsample": (1,),
}

#: Operands that take only certain values. `mask` is 0 or 1; `length` counts a row's elements;
#: `last` and `total` are the last position and the length of a decoder's cache with its new tokens.
USES = {
    ("Attention", 3): "mask",
    ("CumSum", 1): "axes",
    ("EmbedLayerNormalization", 7): "mask",
    ("GRU", 4): "length",
    ("GroupQueryAttention", 5): "last",
    ("GroupQueryAttention", 6): "total",
    ("LSTM", 4): "length",
    ("MultiHeadAttention", 4): "mask",
    ("RNN", 4): "length",
    ("Reshape", 1): "shape",
    ("ReverseSequence", 1): "length",
    ("Squeeze", 1): "axes",
    ("Unsqueeze", 1): "axes",
} | {
    (f"Reduce{kind}", 1): "axes"
    for kind in "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare".split()
}
