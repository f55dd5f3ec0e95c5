"""Which cases belong to which plugin interface. A backend written for one passes its cases for ever."""

ADDED_IN_3 = """
    partial-rope multiply clip hadamard hadamard-inverse window-f32 window-f16 window-i8 causal-conv delta-rule route
    weighted-sum experts-f32 experts-bf16 experts-t1_58-float experts-t1_58-blocks experts-i4-blocks experts-i8-blocks
    model-mixed-blocks model-hybrid model-windowed model-experts model-experts-f32 gradients-mixed-blocks
    gradients-hybrid gradients-windowed gradients-experts gradients-experts-f32 merge-bitnet merge-llama-i4
    merge-llama-i8 merge-experts screened product-i5-float product-i5-blocks product-i6-float product-i6-blocks
    batches-i5-float batches-i5-blocks batches-i6-float batches-i6-blocks exact-sums-i5 exact-sums-i6
    transposed-coarse-i5 gather-i5 gather-i6 model-llama-i5 model-llama-i6 gradients-llama-i5 gradients-llama-i6
    updates-llama-i5 updates-llama-i6 merge-llama-i5 merge-llama-i6
"""
OF_INTERFACE_1 = """
    product-f32 product-f16 product-bf16 product-t1_58-float product-t1_58-groups-float product-t1_58-int8
    product-t1_58-blocks product-t1_58-groups-int8 product-t1_58-groups-blocks product-i4-float product-i4-blocks
    product-i4-wide-blocks product-i8-float product-i8-blocks product-i8-int8 batches-f32 batches-f16 batches-bf16
    batches-t1_58-float batches-t1_58-groups-float batches-t1_58-int8 batches-t1_58-blocks batches-t1_58-groups-int8
    batches-t1_58-groups-blocks batches-i4-float batches-i4-blocks batches-i4-wide-blocks batches-i8-float
    batches-i8-blocks batches-i8-int8 exact-sums-t1_58 exact-sums-i4 exact-sums-i8 transposed transposed-groups
    transposed-coarse-t1_58 transposed-coarse-i8 transposed-coarse-f32 weight-gradient weight-gradient-coarse
    rescore gather-f32 gather-f16 gather-bf16 gather-t1_58 gather-i4 gather-i8 gather-positions waves select slice
    add round-f16 round-i8 rms-norm layer-norm running-norm gelu silu relu2 gated-gelu gated-silu gated-relu2 rope
    attention-f32 attention-f16 attention-i8 model-bitnet model-llama-groups model-llama-i4 model-llama-i8
    model-gpt-learned model-gpt-alibi model-mlp model-mlp-batch-norm gradients-bitnet gradients-llama-groups
    gradients-llama-i4 gradients-llama-i8 gradients-gpt-learned gradients-gpt-alibi gradients-mlp
    gradients-mlp-batch-norm updates-sgd updates-sgd_momentum updates-adam updates-adamw updates-muon
    updates-adamwquant updates-f16-moments updates-llama-groups updates-llama-i4
"""
