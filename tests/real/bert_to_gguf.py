"""bert_to_gguf.py FOLDER FILE: write a BERT sentence-embedding model, with mean pooling, as a float32 GGUF."""

import json
import sys
from pathlib import Path

import gguf
import numpy as np

folder, out = map(Path, sys.argv[1:])
config = json.loads((folder / "config.json").read_text())
vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]

writer = gguf.GGUFWriter(out, "bert")
writer.add_context_length(config["max_position_embeddings"])
writer.add_embedding_length(config["hidden_size"])
writer.add_feed_forward_length(config["intermediate_size"])
writer.add_block_count(config["num_hidden_layers"])
writer.add_head_count(config["num_attention_heads"])
writer.add_layer_norm_eps(config["layer_norm_eps"])
writer.add_causal_attention(False)
writer.add_pooling_type(gguf.PoolingType.MEAN)

# llama.cpp marks the start of a word, where WordPiece marks its continuation.
tokens = sorted(vocabulary, key=vocabulary.get)
is_special = [token.startswith("[") and token.endswith("]") for token in tokens]
spelled = [token[2:] if token.startswith("##") else "▁" + token for token in tokens]
writer.add_tokenizer_model("bert")
writer.add_token_list([tokens[at] if is_special[at] else spelled[at] for at in range(len(tokens))])
writer.add_token_types([gguf.TokenType.CONTROL if each else gguf.TokenType.NORMAL for each in is_special])
writer.add_token_type_count(config["type_vocab_size"])

data = (folder / "model.safetensors").read_bytes()
start = 8 + int.from_bytes(data[:8], "little")
names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config["num_hidden_layers"])
for name, entry in json.loads(data[8:start]).items():
    if (ours := names.get_name(name, try_suffixes=(".weight", ".bias"))) and not name.startswith("pooler"):
        begin, end = entry["data_offsets"]
        writer.add_tensor(ours, np.frombuffer(data[start + begin : start + end], "<f4").reshape(entry["shape"]))

writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
writer.close()
