"""Small programs to explore."""

from pathlib import Path

import torch

import whymiss as wm


def line_of(text):
    lines = Path(__file__).read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if text in line)


def look_alikes(x, w):
    x = torch.tanh(x) * 2
    x = x @ w
    x = torch.tanh(x) * 3
    x = x @ w
    return torch.tanh(x) * 5


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up = torch.nn.LayerNorm(8), torch.nn.Linear(8, 8)

    def forward(self, x):
        return x + self.up(self.norm(x)).relu()


def squash(h, k):
    return torch.tanh(h) * k


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.ModuleList([Block(), Block()])

    def forward(self, x, step):
        for block in self.blocks:
            x = block(x)
        if step == 0:
            x = squash(x, 2)
        print(end="")
        return x


def record_look_alikes():
    """With no disk cache, so that Inductor writes the kernels whatever ran before."""
    torch.compiler.reset()
    with torch._inductor.config.patch(fx_graph_cache=False), wm.record() as run:
        torch.compile(look_alikes)(torch.ones(4, 8), torch.ones(8, 8))
    return run


def record_net():
    torch.compiler.reset()
    net = torch.compile(Net(), backend="aot_eager")
    return wm.record(lambda: [net(torch.ones(2, 8), step) for step in (0, 1)])


def language_model(family, layers=2, **settings):
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 100, "head_dim": 8}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": layers}
    config = transformers.AutoConfig.for_model(family, **sizes, **heads, **settings)
    return transformers.AutoModelForCausalLM.from_config(config)


def inference(family, **settings):
    model = torch.compile(language_model(family, **settings).eval(), backend="aot_eager")
    return torch.no_grad()(lambda: model(torch.arange(6)[None]))


def training():
    model = language_model("llama")
    optimizer, ids = torch.optim.AdamW(model.parameters()), torch.arange(6)[None]

    @torch.compile(backend="aot_eager")
    def step():
        model(ids, labels=ids).loss.backward()
        optimizer.step()

    return lambda: step()


MODELS = {
    "Llama": lambda: inference("llama"),
    "Qwen3-MoE": lambda: inference(
        "qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16
    ),
    "training": training,
}
