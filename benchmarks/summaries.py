"""Which rows the short tables of the README and the performance page show."""

_FLASH_4, _RANK, _SMALL = "Against FlashAttention-4", "One rank of 8", "Host time of a small call"
_EVERYDAY = "Everyday shapes"
_LINEAR, _DELTA = "Linear attention", "gated delta rule, 32768 tokens, 16 and 32 heads of 128"
# For each table: a section of the results, a row's name in it, and what to call that row.
SUMMARIES = {
    "headlines": [
        (_FLASH_4, "16384x16x128 causal, forward", "causal attention, 16,384 tokens"),
        (_FLASH_4, "16384x16x128 causal, backward", "its backward pass"),
        (_RANK, "9450x40x128 (Wan)", "one rank of 8 on 75,600 tokens, sending to itself"),
    ],
    "attention": [
        (_FLASH_4, "65536x16x128, forward", "65,536 tokens"),
        (_FLASH_4, "65536x16x128, backward", "backward"),
        (_FLASH_4, "4096x16x128 causal, forward", "4,096 causal tokens"),
        (_FLASH_4, "4096x16x128 causal, backward", "backward"),
        (_FLASH_4, "16384x32x64 causal, forward", "heads of 64"),
        (_FLASH_4, "16384x32x64 causal, backward", "backward"),
    ],
    "everyday": [
        (_EVERYDAY, f"{shape}, {phase}", label if phase == "forward" else phase)
        for shape, label in (
            ("1x32768x32x128 causal, 8 key heads, documents of about 400", "documents of about 400 tokens"),
            ("1x32768x64x64 causal, 8 key heads, window 128", "a window of 128"),
            ("8x4096x16x72", "heads of 72"),
        )
        for phase in ("forward", "backward")
    ],
    "many GPUs": [
        (_RANK, "9450x40x128 (Wan)", "Wan"),
        (_RANK, "1024x24x128 (Flux)", "Flux"),
        (_RANK, "8192x32x128, 8 key heads, causal, forward + backward", "a causal training step"),
        (_RANK, "the same, in documents", "the same, in packed documents"),
    ],
    "decoding and sparsity": [
        ("Decoding", "1 x 131072 keys", "decoding, 131,072 keys"),
        (_FLASH_4, "32768x16x128 causal, 20% of blocks, forward", "a fifth of the blocks"),
        ("NOSA", "prefill, 65536 tokens", "NOSA's prefill"),
    ],
    "options": [
        ("One GPU", "8192x16x128, dropout 0.1, forward", "dropout, 8,192 tokens"),
        ("One GPU", "8192x16x128, dropout 0.1, backward", "backward"),
        ("One GPU", "8192x16x128, a random mask, forward", "a dense mask"),
        ("One GPU", "8192x16x128, a random mask, backward", "backward"),
        ("One GPU", "8192x16x128, a bias for each head, with its gradient, backward", "a dense bias, backward"),
        ("One GPU", "decoding, 32 x 8192 keys in pages of 16", "decoding from pages of 16"),
    ],
    "linear": [
        ("Against FLA", f"{_DELTA}, usual decay, forward", "gated delta rule, 32,768 tokens"),
        ("Against FLA", f"{_DELTA}, usual decay, backward", "backward"),
        (_LINEAR, f"{_DELTA}, usual decay, forward", "the same"),
        (_LINEAR, f"{_DELTA}, usual decay, backward", "backward"),
        (_LINEAR, f"{_DELTA}, very weak decay, forward", "with a very weak decay"),
        (_LINEAR, f"{_DELTA}, very weak decay, backward", "backward"),
        (_LINEAR, "a decay for each channel, 32768x32x128, forward", "with a decay for each channel"),
        (_LINEAR, "a decay for each channel, 32768x32x128, backward", "backward"),
    ],
    "top-k": [
        (
            "Top-k attention",
            "DeepSeek V3.2's attention, 65536 tokens, forward + backward",
            "DeepSeek V3.2's attention at 65,536 tokens, both passes",
        ),
    ],
    "video": [
        ("Video", "two layers of Wan 14B at 720p, after `enable_kernels`", "two layers of Wan at 720p"),
        ("Video over ranks", "two layers of Wan 14B at 720p, a rank of 8", "the same, on a rank of 8"),
        ("Video over ranks", "six blocks of Flux at a megapixel, a rank of 4, compiled", "Flux, compiled, a rank of 4"),
    ],
    "small ops": [
        ("Memory-bound ops", "merge 16384x40x128, fp32 + bf16", "LSE merge"),
        ("Memory-bound ops", "addcmul 32768x5120, half-width slices", "addcmul on slices"),
        ("Memory-bound ops", "mean_pool 131072x8x128", "mean pooling"),
        ("Memory-bound ops", "quantize 2^28, int8", "int8 quantization"),
    ],
    "the host": [
        (_SMALL, "attention that records gradients", "a small attention call"),
        (_SMALL, "attention, forward and backward", "with its backward pass"),
        ("An enabled Llama-1B on one rank", "a step of 2,048 tokens", "a Llama-1B step of 2,048 tokens"),
    ],
}
