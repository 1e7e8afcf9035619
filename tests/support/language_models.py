"""Real architectures at a tiny size, with weights large enough for a wrong context to change the output."""

import torch
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
)

VOCABULARY = 128
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"max_position_embeddings": 32, "initializer_range": 0.5, "bos_token_id": 0, "eos_token_id": 0}


def tiny_gpt2(kind=GPT2LMHeadModel, **options):
    torch.manual_seed(0)
    return kind(GPT2Config(**SIZES | options))


def tiny_llama():
    torch.manual_seed(0)
    return LlamaForCausalLM(LlamaConfig(**SIZES, intermediate_size=8))


def tiny_bert(kind=BertForSequenceClassification):
    torch.manual_seed(0)
    return kind(BertConfig(**SIZES, intermediate_size=8))
