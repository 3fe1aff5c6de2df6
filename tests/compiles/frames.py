"""A corpus of programs for Dynamo, and a way to run decompiled source in place of each frame."""

import contextlib
import dataclasses
import re
import textwrap
from types import CodeType

import msgspec
import torch

from whymiss.compiles.bytecode.analysis import BytecodeAnalysis
from whymiss.compiles.bytecode.decompiler.inlining import HELPERS
from whymiss.compiles.bytecode.frames import FrameCode, snapshot
from whymiss.compiles.results import Bytecode

CONSTANTS = []
TALLY = 0
brk = torch._dynamo.graph_break


def straight(x):
    return (x * 2).sin() + 1


def branch(x):
    y = x + 1
    if y.sum() > 0:
        return y * 2
    return y - 2


def branch_the_other_way(x):
    y = x + 1
    if y.sum() < 0:  # noqa: SIM108
        y = y * 2
    else:
        y = y - 2
    return y.cos()


def short_circuits(x):
    y = x * 2
    return (y.sum() > 0 and y.max()) or y.min(), 1 if y.mean() < 0 else y


def while_on_data(x):
    y = x.abs() + 1
    while y.sum() < 40:
        y = y * 2
    return y


def prints(x):
    y = x.relu()
    print(f"{y.shape[0]!r:>4} rows", end="\n")
    return y + 1


def item(x):
    scale = x.sum().item()
    return x * scale


def break_inside_a_call(x):
    return torch.add(x + 1, brk() or x, alpha=2)


def under_no_grad(x):
    with torch.no_grad():
        y = x + 1
        brk()
        y = y * torch.is_grad_enabled()
    return y + torch.is_grad_enabled()


def under_nested_with(x):
    with torch.no_grad(), torch.autocast("cpu", dtype=torch.bfloat16):
        y = x @ x
        brk()
        z = y @ x
    return z + 1


def closure_across_a_break(x):
    y = x + 1

    def scaled(by=2):
        return y * by

    brk()
    y = y + 1
    return scaled() + y


def returns_a_closure(x):
    y = x.cos()
    make = lambda z, *, by=3: y * z * by  # noqa: E731
    brk()
    return make(x)


def writes_a_cell(x):
    total = x

    def add():
        nonlocal total
        total = total + 1
        brk()
        total = total * 2

    add()
    return total


def writes_a_global(x):
    global TALLY
    TALLY = 5
    y = x + TALLY
    brk()
    return y * TALLY


def mutates_containers(x):
    items, table, seen = [x], {"a": x, "b": 1}, {1}

    def step(items, table, seen):
        items.append(x + 1)
        table["c"] = x * 2
        del table["b"]
        seen.add(2)
        brk()
        items[0] = items[1] * 3

    step(items, table, seen)
    return items, table, sorted(seen)


@dataclasses.dataclass
class Box:
    value: torch.Tensor
    label: str = "box"


def builds_an_object(x):
    box = Box(x + 1)
    brk()
    box.value = box.value * 2
    return box.value, box.label == "box"


def unpacks(x):
    first, *middle, last = (x + 1).unbind()
    brk()
    return first, middle, last, x[1:, ::2]


def star_arguments(x):
    def inner(*args, scale=1, **kwargs):
        total = sum(args) * scale
        brk()
        return total + kwargs["shift"]

    return inner(*[x, x + 1], **{"scale": 2, "shift": 3})  # noqa: PIE804


def odd_constants(x):
    y = x.to(torch.float64)
    dtype, device = y.dtype, y.device
    brk()
    return y.to(device, dtype) + 1, dtype == torch.float64, float("inf")


def comprehension(x):
    y = x + 1
    values = [brk() or row.sum() for row in y]
    return torch.stack(values) * 2


def dynamic_sizes(x):
    y = x.repeat(2, 1)
    size = y.nonzero().shape[0]
    return y.reshape(-1)[:size] * size


def catches(x):
    y = x + 1
    brk()
    try:
        raise ValueError("no")
    except ValueError:
        y = y * 2
    return y


SMALL = [
    straight,
    branch,
    branch_the_other_way,
    short_circuits,
    while_on_data,
    prints,
    item,
    break_inside_a_call,
    under_no_grad,
    under_nested_with,
    closure_across_a_break,
    returns_a_closure,
    writes_a_cell,
    writes_a_global,
    mutates_containers,
    builds_an_object,
    unpacks,
    star_arguments,
    odd_constants,
    comprehension,
    dynamic_sizes,
    catches,
]


def small(function):
    x = torch.arange(16.0).reshape(4, 4) / 8 - 0.5
    return lambda wrap: wrap(function)(x)


def tiny(wrap):
    from whymiss.runtime.tiny import TinyLlama

    model = TinyLlama()
    with torch.no_grad():
        return [wrap(model)(torch.arange(length)[None]) for length in (4, 8)]


def gpt2(*, use_cache=False, labels=False, generate=False, lora=False):
    def run(wrap):
        import transformers

        model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        if lora:
            import peft

            torch.manual_seed(0)
            options = {"init_lora_weights": False, "fan_in_fan_out": True}
            model = peft.get_peft_model(
                model, peft.LoraConfig(target_modules=["c_attn"], **options)
            )
        model.eval()
        ids = torch.arange(6)[None]
        with torch.set_grad_enabled(labels):
            if generate:
                model.forward = wrap(model.forward)
                return model.generate(ids, max_new_tokens=2, do_sample=False, pad_token_id=50256)
            output = wrap(model)(input_ids=ids, labels=ids if labels else None, use_cache=use_cache)
            return output.loss if labels else output.logits

    return run


PROGRAMS = {function.__name__: small(function) for function in SMALL} | {"tiny": tiny}
MODELS = {
    "distilgpt2": gpt2(),
    "distilgpt2_generate": gpt2(generate=True),
    "lora_training": gpt2(lora=True, labels=True),
}


@contextlib.contextmanager
def decompiled_in_place(text="source"):
    """Dynamo runs the decompiled `text` of each frame. Yields the frames, as they reload."""
    frames = []

    def hook(original, transformed):
        saved = msgspec.json.encode(snapshot(original, transformed))
        frames.append(
            bytecode := Bytecode(BytecodeAnalysis(msgspec.json.decode(saved, type=FrameCode)))
        )
        source = getattr(bytecode, text)
        return source and recompiled(source, transformed)

    torch._dynamo.reset()
    handle = torch._dynamo.convert_frame.register_bytecode_hook(hook)
    try:
        yield frames
    finally:
        handle.remove()
        torch._dynamo.reset()


def recompiled(source, like):
    """A code object for `source` that has the cells, locals and constants of `like`."""
    CONSTANTS.append(like.co_consts)
    constants = f"__import__('sys').modules[{__name__!r}].CONSTANTS[{len(CONSTANTS) - 1}]"
    source = re.sub(r"__const_(\d+)", rf"{constants}[\1]", source)
    free, cells = list(like.co_freevars), list(like.co_cellvars)
    variables = [name for name in [*like.co_varnames, *cells] if name.isidentifier()]
    variables = [name for name in variables if name not in {*like.co_names, *free, *HELPERS}]
    never_run = f"lambda: [{', '.join(free + cells)}]; {' = '.join([*variables, '_', '0'])}"
    enclosed = (
        f"def outer({', '.join(free)}):\n{textwrap.indent(source, '    ')}"
        f"        if {constants} is None: {never_run}\n"
    )
    return only_code_in(only_code_in(compile(enclosed, "<decompiled>", "exec")))


def only_code_in(code):
    return next(constant for constant in code.co_consts if isinstance(constant, CodeType))


def compiled(function):
    return torch.compile(function, backend="eager")
