"""Sound programs on small configs of real architectures. None has a fault to find."""

from functools import partial

import torch
from torch import nn, optim
from torch.nn.attention import flex_attention
from torch.optim import lr_scheduler

from tests.runtime.causes.programs import compiled

DECODER = {
    "vocab_size": 64,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "pad_token_id": 0,
    "eos_token_id": None,
}


def decoder(family, **more):
    import transformers

    config = transformers.AutoConfig.for_model(family, **DECODER, **more)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.forward = compiled(model.forward)
    cache, ids = transformers.StaticCache(config, max_cache_len=16), torch.randint(1, 64, (1, 5))
    model.generate(ids, past_key_values=cache, max_new_tokens=4, disable_compile=True)


def t5():
    import transformers

    sizes = {"vocab_size": 64, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1}
    config = transformers.T5Config(**sizes, num_heads=2, decoder_start_token_id=0)
    model = transformers.T5ForConditionalGeneration(config).eval()
    model.forward = compiled(model.forward)
    model.generate(torch.randint(3, 60, (1, 5)), max_new_tokens=2, min_new_tokens=2)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.time = nn.Linear(1, 4)
        self.down = nn.ModuleList(nn.Conv2d(4, 4, 3, stride=2, padding=1) for _ in range(2))
        self.up = nn.ModuleList(nn.ConvTranspose2d(8, 4, 2, stride=2) for _ in range(2))
        self.norm = nn.GroupNorm(2, 4)

    def forward(self, x, step):
        x, skips = x + self.time(step)[:, :, None, None], []
        for layer in self.down:
            skips.append(x := self.norm(layer(x)).relu())
        for layer in self.up:
            x = layer(torch.cat([x, skips.pop()], 1))
        return x


@torch.no_grad()
def unet():
    denoise, image = compiled(UNet()), torch.randn(2, 4, 8, 8)
    for step in range(3):
        image = image - denoise(image, torch.full((2, 1), float(step)))


def flex():
    attend = compiled(flex_attention.flex_attention)
    mask = flex_attention.create_block_mask(lambda b, h, q, k: q >= k, 1, 1, 16, 16, "cpu")
    for _ in range(2):
        attend(*torch.randn(3, 1, 2, 16, 8).unbind(), block_mask=mask)


def training(optimizer, scheduler=None):
    model = nn.Linear(2, 2)
    updater = optimizer(model.parameters(), lr=torch.tensor(0.01))
    schedule = scheduler and scheduler(updater)
    forward, update = compiled(model), compiled(updater.step, backend="aot_eager")
    for _ in range(4):
        updater.zero_grad()
        forward(torch.randn(3, 2)).square().sum().backward()
        update()
        if schedule:
            schedule.step()


SCHEDULERS = {
    "step": partial(lr_scheduler.StepLR, step_size=1),
    "linear": lr_scheduler.LinearLR,
    "cosine": partial(lr_scheduler.CosineAnnealingLR, T_max=10),
    "lambda": partial(lr_scheduler.LambdaLR, lr_lambda=lambda step: 1 / (step + 1)),
    "one_cycle": partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=9, cycle_momentum=False),
}
OPTIMIZERS = {
    "sgd": partial(optim.SGD, momentum=0.9),
    "adam": optim.Adam,
    "adamw": optim.AdamW,
    "rmsprop": optim.RMSprop,
    "adagrad": optim.Adagrad,
}
SOUND = {
    "llama": partial(decoder, "llama"),
    "gemma3": partial(decoder, "gemma3_text", layer_types=["sliding_attention", "full_attention"]),
    "mixtral": partial(decoder, "mixtral", num_local_experts=2, num_experts_per_tok=1),
    "t5": t5,
    "unet": unet,
    "flex": flex,
    **{name: partial(training, one) for name, one in OPTIMIZERS.items()},
    **{name: partial(training, optim.AdamW, one) for name, one in SCHEDULERS.items()},
}
