"""A tiny hybrid model: `lfm2`, with two recurrent layers of four, random weights and another model's tokenizer.

What it writes is nonsense, but llama.cpp treats it as it does any model whose state cannot be rewound.
"""

import gguf
import numpy as np

WIDTH, HIDDEN, HEADS, KERNEL = 32, 64, 1, 3
SPACE = "Ġ"  # as the tokenizer writes one
KEY_HEADS = [0, HEADS, 0, HEADS]  # by layer; a layer with none is recurrent


def write_hybrid(path, tokenizer_from):
    source, writer = gguf.GGUFReader(tokenizer_from), gguf.GGUFWriter(path, "lfm2")
    for name, field in source.fields.items():
        if name.startswith("tokenizer.") and field.contents() != "":
            writer.add_key_value(name, field.contents(), *field.types[:2])
    tokens = source.fields["tokenizer.ggml.tokens"].contents()
    writer.add_context_length(4096)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(HIDDEN)
    writer.add_block_count(len(KEY_HEADS))
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KEY_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_shortconv_l_cache(KERNEL)
    random = np.random.default_rng(0)
    for name, shape in _shapes(len(tokens)).items():
        weights = np.ones(shape) if name.endswith("norm") else random.normal(0, 0.2, shape)
        if name == "token_embd":  # so that it never writes part of a character, which llama.cpp answers with an error
            weights[[not token.lstrip(SPACE).isascii() for token in tokens]] = 0
        writer.add_tensor(f"{name}.weight", weights.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _shapes(vocabulary):
    square, head = (WIDTH, WIDTH), WIDTH // HEADS
    common = {"attn_norm": WIDTH, "ffn_norm": WIDTH}
    common |= {"ffn_gate": (HIDDEN, WIDTH), "ffn_up": (HIDDEN, WIDTH), "ffn_down": (WIDTH, HIDDEN)}
    attention = dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_output"), square)
    attention |= {"attn_q_norm": head, "attn_k_norm": head}
    recurrent = {
        "shortconv.conv": (WIDTH, KERNEL),
        "shortconv.in_proj": (3 * WIDTH, WIDTH),
        "shortconv.out_proj": square,
    }
    shapes = {"token_embd": (vocabulary, WIDTH), "token_embd_norm": WIDTH}
    for layer, key_heads in enumerate(KEY_HEADS):
        parts = common | (attention if key_heads else recurrent)
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in parts.items()}
    return shapes
