"""Cases in which one of torch's modes, or an argument of torch.compile, changed."""

from whymiss import quotes
from whymiss.compiles.causes.cases.story import (
    Account,
    Cases,
    Story,
)
from whymiss.findings import Cause
from whymiss.quotes import say

cases = Cases()

_PART_OF_EVALUATING = (".training", ".requires_grad", "grad_mode", "inference_mode")


@cases.of(Cause.GLOBAL_STATE, "train_eval")
@cases.of(Cause.VALUE, "train_eval")
def train_and_eval(story: Story) -> Account:
    return Account(
        "Warm up in each mode that you will use.",
        remark="Training and evaluation, train() and eval(), each take a graph."
        + story.also_changed(lambda other: not other.subject.endswith(_PART_OF_EVALUATING)),
        is_expected=True,
    )


@cases.of(Cause.GLOBAL_STATE, "made")
def tensor_from_inference_mode(story: Story) -> Account:
    when = "before, and is not now" if story.change.before == "True" else "now, and was not before"
    tensor = quotes.expression(story.change.likewise[0])
    return Account(
        "Make the warm-up inputs and the real ones alike: all under inference_mode, or none.",
        say("the tensor {} was made or used under inference_mode {}", tensor, when),
    )


@cases.of(Cause.GLOBAL_STATE, "partly")
def inference_mode_in_part(story: Story) -> Account:
    clause = "inference_mode covered both the making and the use of {} in only one call"
    return Account(
        "Make the inputs and make the call under inference_mode, or do neither.",
        say(clause, quotes.expression(story.change.likewise[0])),
    )


@cases.of(Cause.GLOBAL_STATE)
def other_mode(story: Story) -> Account:
    match story.change.subject:
        case "default_device":
            advice = (
                "`with torch.device(...)` and torch.set_default_device set it. Make every call "
                "under the same one, the warm-up included, or leave the block before calling."
            )
        case "torch_function_mode":
            advice = (
                "A TorchFunctionMode, such as `with torch.device(...)`, covers one call and not "
                "another. Make every call under the same modes."
            )
        case "stream":
            advice = "Make every call on the same stream, or warm up on each."
        case "grad_mode":
            advice = (
                "Warm up as you will run, with or without torch.no_grad(). If this is an "
                "evaluation pass in training, one more graph is expected."
            )
        case _:
            advice = say(
                "Set {} before the first compile, and the same way every time.", story.subject
            )
    return Account(advice)


@cases.of(Cause.SETTING, "backend", "new_backend")
def other_backend(story: Story) -> Account:
    if story.change.aspect == "new_backend":
        clause = "the backend is a new object, such as a fresh lambda, or has other options"
    else:
        clause = "torch.compile was given another backend, a new object for it, or other options"
    advice = "Compile with one backend and the same options, and make the backend's object once."
    return Account(advice, clause)


@cases.of(Cause.SETTING, "option", "inductor_option")
def other_option(story: Story) -> Account:
    return Account(
        "All of a function's compiles share one cache. Call torch.compile once for it, or always "
        "with the same arguments."
    )
