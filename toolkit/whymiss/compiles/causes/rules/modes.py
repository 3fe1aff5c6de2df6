"""Rules for a change in one of torch's modes, or in an argument of torch.compile."""

from whymiss import sensitive
from whymiss.changes import Aspect
from whymiss.compiles.causes.rules.base import Explanation, MissGroup, RuleSet
from whymiss.findings import Cause
from whymiss.sensitive import fill

rules = RuleSet()

_PART_OF_EVALUATING = (".training", ".requires_grad", "grad_mode", "inference_mode")


@rules.register(Cause.GLOBAL_STATE, Aspect.TRAIN_EVAL)
@rules.register(Cause.VALUE, Aspect.TRAIN_EVAL)
def train_and_eval(group: MissGroup) -> Explanation:
    return Explanation(
        "Warm up in each mode that you will use.",
        remark="Training and evaluation, train() and eval(), each take a graph."
        + group.describe_other_changes(
            lambda other: not other.subject.endswith(_PART_OF_EVALUATING)
        ),
        is_expected=True,
    )


@rules.register(Cause.GLOBAL_STATE, Aspect.INFERENCE_TENSOR)
def tensor_from_inference_mode(group: MissGroup) -> Explanation:
    when = "before, and is not now" if group.change.before == "True" else "now, and was not before"
    tensor = sensitive.expression(group.change.other_subjects[0])
    return Explanation(
        "Make the warm-up inputs and the real ones alike: all under inference_mode, or none.",
        fill("the tensor {} was made or used under inference_mode {}", tensor, when),
    )


@rules.register(Cause.GLOBAL_STATE, Aspect.MIXED_INFERENCE)
def inference_mode_in_part(group: MissGroup) -> Explanation:
    clause = "inference_mode covered both the making and the use of {} in only one call"
    return Explanation(
        "Make the inputs and make the call under inference_mode, or do neither.",
        fill(clause, sensitive.expression(group.change.other_subjects[0])),
    )


@rules.register(Cause.GLOBAL_STATE)
def other_mode(group: MissGroup) -> Explanation:
    match group.change.subject:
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
            advice = fill(
                "Set {} before the first compile, and the same way every time.", group.subject
            )
    return Explanation(advice)


@rules.register(Cause.SETTING, Aspect.BACKEND, Aspect.CUSTOM_BACKEND)
def other_backend(group: MissGroup) -> Explanation:
    if group.change.aspect == Aspect.CUSTOM_BACKEND:
        clause = "the backend is a new object, such as a fresh lambda, or has other options"
    else:
        clause = "torch.compile was given another backend, a new object for it, or other options"
    advice = "Compile with one backend and the same options, and make the backend's object once."
    return Explanation(advice, clause)


@rules.register(Cause.SETTING, Aspect.COMPILE_OPTION, Aspect.INDUCTOR_OPTION)
def other_option(group: MissGroup) -> Explanation:
    return Explanation(
        "All of a function's compiles share one cache. Call torch.compile once for it, or always "
        "with the same arguments."
    )
