"""What is known about each ONNX operator, by `(domain, name)`. ONNX's own domain is empty."""

from functools import cache

import onnx

# Draw on every run. A `seed` attribute does not help: runtimes differ in what they make of it.
RANDOM = frozenset(
    {
        ("", "Bernoulli"),
        ("", "Multinomial"),
        ("", "RandomNormal"),
        ("", "RandomNormalLike"),
        ("", "RandomUniform"),
        ("", "RandomUniformLike"),
        ("com.microsoft", "Sampling"),
    }
)

# Draw in training mode only. The value is the index of the `ratio` input; `training_mode` is next.
DROPOUTS = {
    ("", "Dropout"): 1,
    ("com.microsoft", "BiasDropout"): 3,
    ("com.microsoft", "BitmaskBiasDropout"): 3,
    ("com.microsoft", "BitmaskDropout"): 1,
}

# Never draw, but in training mode use the batch's statistics in place of the learned ones.
BATCH_NORMS = frozenset(
    {("", "BatchNormalization"), ("com.ms.internal.nhwc", "BatchNormalization")}
)

_ONNX_DOMAINS = ("", "ai.onnx.ml", "ai.onnx.preview", "ai.onnx.preview.training")

# EPContext, Snpe and TensorRT's plugins are left out: they run code that the graph does not show.
_ONNX_RUNTIME = {
    "": """
        Affine Crop DynamicSlice GRUUnit GivenTensorFill ImageScaler MemcpyFromHost MemcpyToHost
        ParametricSoftplus Scale ScaledTanh SimplifiedLayerNormalization
    """,
    "com.microsoft": """
        Attention AttnLSTM BeamSearch BiasAdd BiasGelu BiasSoftmax BiasSplitGelu
        BifurcationDetector BranchwiseRMSNorm CDist CausalConvWithState ComplexMul ComplexMulConj
        ConvStateReplay ConvTransposeWithDynamicPads CropAndResize DecoderAttention
        DecoderMaskedMultiHeadAttention DecoderMaskedSelfAttention DequantizeBFP DequantizeLinear
        DequantizeWithOrder DynamicQuantizeLSTM DynamicQuantizeMatMul DynamicSparseAttention
        DynamicTimeWarping EmbedLayerNormalization EngramGate ExpandDims FastGelu FusedConv
        FusedGemm FusedMatMul FusedMatMulActivation GatedAdd GatedDeltaNet GatedDeltaNetStateReplay
        GatedRMSNorm GatedRelativePositionBias GatherBlockQuantized GatherND GatherPacked Gelu
        GemmFastGelu GemmFloat8 GemmaRotaryEmbedding GreedySearch GridSample GroupNorm
        GroupQueryAttention HyperConnectionLowRankMix HyperConnectionPostMix HyperConnectionPreMix
        Inverse Irfft IsAllFinite LinearAttention LinearAttentionGate LongformerAttention
        MRotaryEmbedding MatMulBlockQuantizedFp4Weight MatMulBlockQuantizedFp8Weight MatMulBnb4
        MatMulFpQ4 MatMulInteger16 MatMulIntegerToFloat MatMulNBits MatMulNBitsMlp MatMulNBitsQLoRA
        MatMulNBitsQkv MatMulPacked MaxpoolWithMask MoE MoEGroupRouter MoEPacked MulInteger
        MultiHeadAttention MurmurHash3 NGramHashMapping NGramRepeatBlock NhwcConv NhwcFusedConv
        NhwcMaxPool PackedAttention PackedMultiHeadAttention PackedSparseAttentionIndexer
        PackedSparseAttentionIndexerMerge Pad PagedAttention QAttention QEmbedLayerNormalization
        QGemm QLinearAdd QLinearAveragePool QLinearConcat QLinearConv QLinearGlobalAveragePool
        QLinearLeakyRelu QLinearMul QLinearReduceMean QLinearSigmoid QLinearSoftmax QLinearWhere
        QMoE QOrderedAttention QOrderedGelu QOrderedLayerNormalization QOrderedLongformerAttention
        QOrderedMatMul QuantizeBFP QuantizeLinear QuantizeWithOrder QuickGelu RMSNormRotary Range
        ReduceSumInteger RelativePositionBias RemovePadding RestorePadding Rfft RotaryEmbedding
        RouterGateUpProj ScaledSiLU SkipGroupNorm SkipLayerNormalization
        SkipSimplifiedLayerNormalization SparseAttention SparseAttentionIndexer
        SparsePagedAttention SparseToDenseMatMul SpeculativePrefixCommit SwiGLU Tokenizer
        TorchEmbedding TransposeMatMul Trilu UnfoldTensor Unique VarlenCausalConvWithState
        VarlenNGramHashMapping WhisperBeamSearch WordConvEmbedding
    """,
    "com.microsoft.nchwc": """
        AveragePool Conv GlobalAveragePool GlobalMaxPool MaxPool ReorderInput ReorderOutput
        Upsample
    """,
    "com.ms.internal.nhwc": """
        AveragePool BatchNormalization Conv ConvTranspose DepthToSpace GlobalAveragePool
        GlobalLpPool GlobalMaxPool GridSample InstanceNormalization LRN LpPool MaxPool MaxUnpool
        QLinearAveragePool QLinearConv QLinearConvTranspose Resize SpaceToDepth
    """,
}

# ONNX Runtime's own operators that draw nothing.
CONTRIB = frozenset(
    (domain, name) for domain, names in _ONNX_RUNTIME.items() for name in names.split()
)


@cache
def is_deterministic(domain: str, name: str) -> bool:
    """Whether the operator is known never to draw, leaving aside any subgraph that it runs."""
    if (domain, name) in CONTRIB:
        return True
    if domain not in _ONNX_DOMAINS or not onnx.defs.has(name, domain):
        return False
    # A later ONNX may add a random operator. So far each of them has taken a seed.
    return "seed" not in onnx.defs.get_schema(name, domain).attributes
