"""Reference formulas for a fused optimizer's step on one parameter, independent of torch's fused kernels."""

from typing import Any, Callable, Dict

import torch

from .formula import Formula
from .schema import Named, OpSchema, any_of

FUSED_STEP = any_of("_fused_(sgd|adamw?|adagrad)")
_MOMENTUM = "momentum_buffer_list"


def _step_gradient(a: Named) -> Any:
    """Return the gradient as the step uses it, before any weight decay."""
    grad = a["grads"][0] / (1 if a["grad_scale"] is None else a["grad_scale"].item())
    return -grad if a["maximize"] else grad


def _step_count(a: Named) -> float:
    count = float(a["state_steps"][0])
    if count < 1:
        raise ValueError("no optimizer has that count of steps")
    return count


def _sgd_step(a: Named) -> Named:
    (param,) = a["self"]
    grad = momentum = _step_gradient(a) + a["weight_decay"] * param
    if a[_MOMENTUM]:
        momentum = a["momentum"] * a[_MOMENTUM][0] + (1 - a["dampening"]) * grad
    direction = grad + a["momentum"] * momentum if a["nesterov"] else momentum
    return {"self": param - float(a["lr"]) * direction, _MOMENTUM: momentum}


def _adam_step(a: Named) -> Named:
    (param,), count = a["self"], _step_count(a)
    grad = _step_gradient(a) + a["weight_decay"] * param
    mean = a["beta1"] * a["exp_avgs"][0] + (1 - a["beta1"]) * grad
    square = a["beta2"] * a["exp_avg_sqs"][0] + (1 - a["beta2"]) * grad * grad
    largest = torch.maximum(a["max_exp_avg_sqs"][0], square) if a["amsgrad"] else square
    direction = mean / (1 - a["beta1"] ** count) / ((largest / (1 - a["beta2"] ** count)).sqrt() + a["eps"])
    moved = param - float(a["lr"]) * direction
    return {"self": moved, "exp_avgs": mean, "exp_avg_sqs": square, "max_exp_avg_sqs": largest}


def _adamw_step(a: Named) -> Named:
    decayed = a["self"][0] * (1 - float(a["lr"]) * a["weight_decay"])
    return _adam_step({**a, "self": [decayed], "weight_decay": 0})


def _adagrad_step(a: Named) -> Named:
    (param,) = a["self"]
    grad = _step_gradient(a) + a["weight_decay"] * param
    total = a["state_sums"][0] + grad * grad
    rate = float(a["lr"]) / (1 + (_step_count(a) - 1) * a["lr_decay"])
    return {"self": param - rate * grad / (total.sqrt() + a["eps"]), "state_sums": total}


_STEPS: Dict[str, Callable[[Named], Named]] = {
    "_fused_sgd": _sgd_step,
    "_fused_adam": _adam_step,
    "_fused_adamw": _adamw_step,
    "_fused_adagrad": _adagrad_step,
}


def fused_step_formula(op: OpSchema, a: Named, index: int) -> Formula:
    """Return the formula for the `index`th list of tensors that the step writes. Each list holds one tensor."""
    lists = [name for name, kind in op.types.items() if kind.startswith("List[Tensor")]
    name = lists[index]
    is_skipped = a["found_inf"] is not None and a["found_inf"].item() == 1
    is_first = bool(a.get("is_first_step"))
    if is_first:  # the momentum buffer is still uninitialised
        a[_MOMENTUM] = []
    if is_skipped:  # the gradients hold an infinity, which is not read
        a.update({other: [] for other in lists if other not in (name, "self")})

    def compute(a: Named) -> Any:
        if name in ("grads", "state_steps"):
            raise ValueError("it is no result of the step")
        if not is_skipped:
            return _STEPS[op.name](a)[name]
        # The next step will not count as the first, so it reads this momentum.
        return a[name][0] if a[name] else torch.zeros_like(a["self"][0])

    subject = "the parameter" if name == "self" else name
    if name == _MOMENTUM:
        subject = (
            "the momentum, which a skipped first step has to clear" if is_skipped and is_first else "the momentum"
        )
    axes = {other: "*" for other in lists if other != "state_steps"}
    return Formula(compute, axes, "*", step_from="self" if name == "self" else "", subject=subject)
