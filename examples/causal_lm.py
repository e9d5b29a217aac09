"""A Hugging Face causal model with LoRA, a padding collator and -100 labels. It needs transformers and peft."""

import random

import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

import jagline as jl


def make_model() -> nn.Module:
    """A tiny one with random weights; `AutoModelForCausalLM.from_pretrained` goes in the same place."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    base = LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, **sizes))
    return get_peft_model(base, LoraConfig(r=4, target_modules=["q_proj", "v_proj", "down_proj"])).train()


def collate(texts: list[list[int]]) -> dict[str, torch.Tensor]:
    labels = pad_sequence([torch.tensor(text) for text in texts], batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": (labels >= 0).long(), "labels": labels}


def make_loader(seed: int = 0) -> DataLoader:
    generator = random.Random(seed)
    texts = [list(range(start := generator.randrange(30), start + generator.randint(3, 20))) for _ in range(120)]
    return DataLoader(texts, batch_size=16, shuffle=True, collate_fn=collate)


def train(model: nn.Module, loader: DataLoader, out: str, workers: int = 1) -> jl.Run:
    return jl.fit(
        model,
        lambda output, batch: output.loss,  # a mean over tokens, and so over all the step's tokens
        loader,
        forward=lambda model, batch: model(**batch),
        valid=make_loader(seed=1),
        out=out,
        optimizer=lambda parameters: torch.optim.AdamW(parameters, lr=0.003),
        clip=1.0,
        epochs=2,
        workers=workers,
    )


if __name__ == "__main__":
    print(train(make_model(), make_loader(), "runs/causal-lm").metrics)
