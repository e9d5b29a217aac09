"""Tiny random Hugging Face encoders with real tokenizers, built offline."""

import string
from pathlib import Path

WIDTH = 16
POSITIONS = 128  # the most tokens that the BERT and RoBERTa take; XLNet has no limit
_CHARACTERS = string.ascii_lowercase + string.digits + string.punctuation


def tiny_encoder(folder, kind="bert", words=()):
    """Save a "bert", "roberta" or "xlnet" in `folder`. Each of `words` is one token, and other text is spelled out."""
    import torch
    import transformers

    words = sorted({word.lower() for word in words})
    tokenizer, config = {"bert": _bert, "roberta": _roberta, "xlnet": _xlnet}[kind](transformers, words)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        transformers.AutoModel.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return Path(folder)


def _numbered(tokens):
    return {token: number for number, token in enumerate(dict.fromkeys(tokens))}


def _sizes(tokenizer):
    return {
        "vocab_size": len(tokenizer),
        "hidden_size": WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 2 * WIDTH,
    }


def _bert(transformers, words):
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    vocab = _numbered([*special, *_CHARACTERS, *(f"##{character}" for character in _CHARACTERS), *words])
    tokenizer = transformers.BertTokenizer(vocab=vocab, model_max_length=POSITIONS)
    return tokenizer, transformers.BertConfig(**_sizes(tokenizer), max_position_embeddings=POSITIONS)


def _roberta(transformers, words):
    from tokenizers.pre_tokenizers import ByteLevel

    spellings = [spelling for word in words if word.isascii() for spelling in (f"Ġ{word}", word)]  # Ġ is a space
    merges = list(dict.fromkeys((word[:end], word[end]) for word in spellings for end in range(1, len(word))))
    merges.sort(key=lambda pair: not pair[0].startswith("Ġ"))
    special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    vocab = _numbered([*special, *sorted(ByteLevel.alphabet()), *map("".join, merges)])
    tokenizer = transformers.RobertaTokenizer(vocab=vocab, merges=merges, model_max_length=POSITIONS)
    config = transformers.RobertaConfig(**_sizes(tokenizer), max_position_embeddings=POSITIONS + 2, type_vocab_size=1)
    return tokenizer, config


def _xlnet(transformers, words):
    special = ["<unk>", "<s>", "</s>", "<cls>", "<sep>", "<pad>", "<mask>", "<eod>", "<eop>"]
    pieces = ["▁", *_CHARACTERS, *string.ascii_uppercase, *(f"▁{word}" for word in words)]  # ▁ starts a word
    vocab = [(token, 0.0) for token in special] + [(piece, -5.0) for piece in dict.fromkeys(pieces)]
    tokenizer = transformers.XLNetTokenizer(vocab=vocab)
    config = transformers.XLNetConfig(vocab_size=len(tokenizer), d_model=WIDTH, n_layer=1, n_head=2, d_inner=2 * WIDTH)
    return tokenizer, config
