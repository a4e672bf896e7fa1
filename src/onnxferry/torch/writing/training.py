"""The text of `train.py`: the objective, the optimizer, and one step of training."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from onnxferry.torch.call import keywords, option
from onnxferry.torch.dtypes import literal
from onnxferry.torch.names import RESERVED, snake_case, unique
from onnxferry.torch.writing.objective import OBJECTIVE_METHOD
from onnxferry.torch.writing.source import comments, helpers, used_helpers
from onnxferry.training import TrainingPlan, UpdateRule

_OWN_NAMES = ("model", "optimizer", "loss", "penalized", "weight", "objective", "train_step", "make_optimizer")


def training_source(plan: TrainingPlan, inputs: Sequence[str], parameters: Mapping[str, str]) -> str:
    """`parameters` has the code for each trained weight of the model, which starts with `self`."""
    taken = {*RESERVED, *_OWN_NAMES, *helpers()}

    def fresh(wanted: str) -> str:
        taken.add(name := unique(snake_case(wanted), taken))
        return name

    def chosen(weights: Sequence[str]) -> str | None:
        codes = [f"model{parameters[name].removeprefix('self')}" for name in weights if name in parameters]
        return "model.parameters()" if len(codes) == len(parameters) else f"[{', '.join(codes)}]" if codes else None

    arguments = [fresh(name) for name in inputs]
    terms = {name: fresh(name) for name in dict(plan.terms)}
    typed, given = "".join(f", {name}: Tensor" for name in arguments), ", ".join(arguments)
    sums = [f"{_times(factor)}{terms[name]}.sum() / len({terms[name]})" for name, factor in plan.terms]
    objective = [f"{', '.join(terms.values())} = model.{OBJECTIVE_METHOD}({given})", f"loss = {' + '.join(sums)}"]
    for factor, names in plan.penalties:
        if weights := chosen(names):
            objective.append(
                f"loss = loss + {literal(factor)} / 2 * sum(weight.square().sum() for weight in {weights})"
            )
    by_rule = defaultdict(list)
    for name, rule in plan.rules.items():
        by_rule[rule].append(name)
    made = [_optimizer(rule, weights) for rule, names in by_rule.items() if (weights := chosen(names))]
    kind, optimizer = (
        ("torch.optim.Optimizer", made[0]) if len(made) == 1 else ("Optimizers", f"Optimizers({', '.join(made)})")
    )
    body = "\n    ".join([*objective[:-1], objective[-1].replace("loss = ", "return ", 1)])
    functions = f'''\
def make_optimizer(model: nn.Module) -> {kind}:
    """Its state starts from zero."""
    return {optimizer}


def objective(model: nn.Module{typed}) -> Tensor:
    {body}


def train_step(model: nn.Module, optimizer: {kind}{typed}) -> float:
    """Trains on one batch, and returns its objective. The model stays in training mode."""
    model.train()
    optimizer.zero_grad()
    loss = objective({", ".join(["model", *arguments])})
    loss.backward()
    optimizer.step()
    return loss.item()
'''
    head = '"""One step of training, with the objective and the optimizer of the LBANN run."""'
    left_out = f"# Not as in LBANN:\n{comments(plan.left_out, None)}" if plan.left_out else ""
    top = "\n\n".join(filter(None, [head, left_out, "import torch\nfrom torch import Tensor, nn"]))
    return "\n\n\n".join([top, *used_helpers([functions]), functions])


def _times(factor: float) -> str:
    return "" if factor == 1 else f"{literal(factor)} * "


def _optimizer(rule: UpdateRule, weights: str) -> str:
    rate, epsilon = option("lr", rule.learning_rate, None), option("eps", rule.epsilon, None)
    constructor, options = {
        "sgd": ("torch.optim.SGD", [option("momentum", rule.decay, 0.0), option("nesterov", rule.is_nesterov, False)]),
        "adam": (
            "LbannAdam",
            [
                option("betas", (rule.decay, rule.second_decay), None),
                epsilon,
                option("weight_decay", rule.weight_decay, None),
            ],
        ),
        "rmsprop": ("torch.optim.RMSprop", [option("alpha", rule.decay, None), epsilon]),
        "adagrad": ("torch.optim.Adagrad", [epsilon]),
    }[rule.kind]
    return f"{constructor}({weights}{keywords(rate, *options)})"
