"""The attributes and inputs that each op's shape and tiling rules were written for.

A node that has any other is opaque: a newer release may add one that changes what the op does.
"""

from __future__ import annotations

from graphcut.ir import walk
from graphcut.ir.ops.registry import BROADCASTING, CONTRIB, ML, REDUCTIONS
from graphcut.ir.proto import pb

_WINDOW = "auto_pad dilations kernel_shape pads strides"
_HEADS = "mask_filter_value num_heads scale unidirectional"
_RECURRENT = "activation_alpha activation_beta activations clip direction hidden_size"
#: By ops, their attributes. `NAME=N` is known at that value alone, and a number is the most inputs.
#: An op that is not listed may have no attribute.
_STANDARD = {
    BROADCASTING: "axis broadcast direction fmod",
    REDUCTIONS: "2 axes keepdims noop_with_empty_axes",
    "ArgMax ArgMin": "axis keepdims select_last_index",
    "Attention": """7 is_causal kv_num_heads left_window_size q_num_heads qk_matmul_output_mode
        right_window_size scale softcap softmax_precision""",
    "AveragePool LpPool MaxPool": f"{_WINDOW} ceil_mode count_include_pad p storage_order",
    "BatchNormalization": "5 epsilon momentum spatial training_mode",
    "Cast CastLike": "round_mode saturate to",
    "Celu Elu HardSigmoid LeakyRelu Selu Swish ThresholdedRelu": "alpha beta gamma",
    "Clip": "3 max min",
    "Concat Flatten Gather GatherElements Hardmax LogSoftmax Softmax": "axis",
    "ConstantOfShape": "value",
    "Conv": f"3 {_WINDOW} group",
    "ConvInteger QLinearConv": f"{_WINDOW} group",
    "ConvTranspose": f"3 {_WINDOW} group output_padding output_shape",
    "CumSum": "2 exclusive reverse",
    "DepthToSpace SpaceToDepth": "blocksize mode",
    "DequantizeLinear QuantizeLinear": "3 axis block_size output_dtype precision saturate",
    "Dropout": "3 ratio seed",
    "Einsum": "equation",
    "Gelu": "approximate",
    "Gemm": "3 alpha beta transA transB",
    "GlobalLpPool LpNormalization": "axis p",
    "GRU RNN": f"6 {_RECURRENT} layout linear_before_reset",
    "GroupNormalization InstanceNormalization": "3 epsilon num_groups stash_type",
    "IsInf": "detect_negative detect_positive",
    "LayerNormalization RMSNormalization SimplifiedLayerNormalization": "3 axis epsilon stash_type",
    "LRN": "alpha beta bias size",
    "LSTM": f"8 {_RECURRENT} input_forget layout",
    "MaxUnpool": "3 kernel_shape pads strides",
    "OneHot": "3 axis",
    "Pad": "4 mode pads value",
    "Range": "stash_type",
    "Reshape": "2 allowzero shape",
    "Resize Upsample": """4 antialias axes coordinate_transformation_mode cubic_coeff_a
        exclude_outside extrapolation_value keep_aspect_ratio_policy mode nearest_mode scales""",
    "RotaryEmbedding": "4 interleaved num_heads rotary_embedding_dim",
    "Shape": "end start",
    "Shrink": "bias lambd",
    "Slice": "5 axes ends starts",
    "Split": "2 axis num_outputs split",
    "Squeeze Unsqueeze": "2 axes",
    "STFT": "4 onesided",
    "TopK": "2 axis k largest sorted",
    "Transpose": "perm",
    "Trilu": "2 upper",
}
_CONTRIB = {
    "Attention": f"""7 {_HEADS} do_rotary past_present_share_buffer qkv_hidden_sizes
        rotary_embedding_dim""",
    "BiasSoftmax": "2 axis is_inner_broadcast",
    "DequantizeLinear QLinearConcat QLinearSoftmax QuantizeLinear": "axis opset",
    "DynamicQuantizeLSTM": f"12 {_RECURRENT} input_forget",
    "EmbedLayerNormalization": "9 epsilon mask_index_type",
    "FusedConv": f"4 {_WINDOW} activation activation_params group",
    "FusedGemm": """3 activation activation_alpha activation_beta activation_gamma alpha beta
        transA transB""",
    "FusedMatMul TransposeMatMul": "2 alpha transA transB transBatchA transBatchB",
    "GatherBlockQuantized": "4 bits block_size gather_axis quantize_axis",
    "GroupNorm": "3 activation channels_last epsilon groups",
    "GroupQueryAttention": """16 causal do_rotary k_norm_epsilon k_quant_type kv_cache_bit_width
        kv_num_heads local_window_size num_heads q_norm_epsilon qk_norm_epsilon qk_output
        rotary_interleaved scale sliding_window_cache=0 smooth_softmax softcap v_quant_type""",
    "MatMulBnb4": "3 K N block_size quant_type training_mode transB=1",
    "MatMulIntegerToFloat": "7",
    "MatMulNBits": "6 K N accuracy_level bits block_size weight_prepacked",
    "MultiHeadAttention": f"10 {_HEADS}",
    "QAttention": f"9 {_HEADS} do_rotary past_present_share_buffer",
    "QGemm": "9 alpha transA transB",
    "QLinearAveragePool QLinearGlobalAveragePool": f"""5 {_WINDOW} ceil_mode channels_last
        count_include_pad""",
    "QLinearConv": f"9 {_WINDOW} channels_last group",
    "QLinearLeakyRelu QuickGelu": "alpha",
    "RotaryEmbedding": "4 interleaved is_packed_batching num_heads rotary_embedding_dim scale",
    "SkipLayerNormalization SkipSimplifiedLayerNormalization": "5 epsilon",
}
_LABELS = "classlabels_int64s classlabels_ints classlabels_strings post_transform"
_KERNEL = "coefficients kernel_params kernel_type rho support_vectors"
_TREES = """base_values base_values_as_tensor nodes_falsenodeids nodes_featureids nodes_hitrates
    nodes_hitrates_as_tensor nodes_missing_value_tracks_true nodes_modes nodes_nodeids nodes_treeids
    nodes_truenodeids nodes_values nodes_values_as_tensor"""
_ML = {
    "ArrayFeatureExtractor": "2",
    "Binarizer": "1 threshold",
    "CategoryMapper": "1 cats_int64s cats_strings default_int64 default_string",
    "FeatureVectorizer": "inputdimensions",
    "Imputer": """1 imputed_value_floats imputed_value_int64s replaced_value_float
        replaced_value_int64""",
    "LabelEncoder": """1 classes_strings default_float default_int64 default_string default_tensor
        keys_floats keys_int64s keys_strings keys_tensor values_floats values_int64s values_strings
        values_tensor""",
    "LinearClassifier": f"1 {_LABELS} coefficients intercepts multi_class",
    "LinearRegressor": "1 coefficients intercepts post_transform targets",
    "Normalizer": "1 norm",
    "OneHotEncoder": "1 cats_int64s cats_strings zeros",
    "Scaler": "1 offset scale",
    "SVMClassifier": f"1 {_KERNEL} {_LABELS} prob_a prob_b vectors_per_class",
    "SVMRegressor": f"1 {_KERNEL} n_supports one_class post_transform",
    "TreeEnsemble": """1 aggregate_function leaf_targetids leaf_weights membership_values n_targets
        nodes_falseleafs nodes_falsenodeids nodes_featureids nodes_hitrates
        nodes_missing_value_tracks_true nodes_modes nodes_splits nodes_trueleafs nodes_truenodeids
        post_transform tree_roots""",
    "TreeEnsembleClassifier": f"""1 {_TREES} {_LABELS} class_ids class_nodeids class_treeids
        class_weights class_weights_as_tensor""",
    "TreeEnsembleRegressor": f"""1 {_TREES} aggregate_function n_targets post_transform target_ids
        target_nodeids target_treeids target_weights target_weights_as_tensor""",
}
_KNOWN = {
    (domain, name): frozenset(words.split())
    for domains, table in ((walk.ONNX_DOMAINS, _STANDARD), (CONTRIB, _CONTRIB), (ML, _ML))
    for domain in domains
    for names, words in table.items()
    for name in names.split()
}


def is_reviewed(node: pb.NodeProto) -> bool:
    """Attributes that start with two underscores are marks, which no kernel reads."""
    known = _KNOWN.get((node.domain, node.op_type), frozenset())
    return not any(any(node.input[int(word) :]) for word in known if word.isdecimal()) and all(
        item.name in known or f"{item.name}={item.i}" in known or item.name.startswith("__")
        for item in node.attribute
    )
