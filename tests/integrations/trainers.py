"""TRL's trainers on a tiny model, with their defaults but for what makes a comparison exact."""

import datasets
import torch
import transformers
import trl
from peft import LoraConfig

from optimum import attune

PROMPTS = ["What is the river called?", "Name a bird.", "Why?", "Count up to three, please."]
GOOD, BAD = (
    [" The Ouse.", " A wren, or a rook.", " It is so.", " 1 2 3"],
    [" No idea at all.", " Cod.", " Eh", " 7, and 9"],
)


def _length(completions, **unused):
    return [float(sum(map(ord, it)) % 7) for it in completions]


_PAIRS = {"prompt": PROMPTS, "chosen": GOOD, "rejected": BAD}
_ROLLOUTS = {"num_generations": 2, "max_completion_length": 3, "beta": 0.1, "temperature": 0.9}
# The data, and further settings.
KINDS = {
    "SFT": ({"prompt": PROMPTS * 2, "completion": GOOD + BAD}, {}),
    "DPO": (_PAIRS, {}),
    "KTO": ({"prompt": PROMPTS * 2, "completion": GOOD + BAD, "label": [True] * 4 + [False] * 4}, {}),
    "Reward": (_PAIRS, {}),
    "GRPO": ({"prompt": PROMPTS}, _ROLLOUTS),
    "RLOO": ({"prompt": PROMPTS}, _ROLLOUTS),
}


def build(kind, folder, output, route=None, lora=False, steps=2, backend=None, **settings):
    """`route` is what gets patched: the "model" before the trainer has it, the "trainer", or nothing."""
    columns, more = KINDS[kind]
    arguments = {
        "max_steps": steps, "per_device_train_batch_size": 4, "optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0,
        "bf16": False, "save_strategy": "no", "report_to": [], "disable_tqdm": True, "logging_steps": 1,
        "use_cpu": not torch.cuda.is_available(),
    }  # fmt: skip
    transformers.set_seed(0)
    if kind == "Reward":
        model = transformers.AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    if route == "model":
        attune.patch(model, backend)
    adapters = LoraConfig(
        target_modules="all-linear", init_lora_weights=False, task_type="SEQ_CLS" if kind == "Reward" else "CAUSAL_LM"
    )
    trainer = getattr(trl, f"{kind}Trainer")(
        model,
        args=getattr(trl, f"{kind}Config")(str(output), **arguments | more | settings),
        train_dataset=datasets.Dataset.from_dict(columns),
        peft_config=adapters if lora else None,
        **({"reward_funcs": _length} if more else {}),
    )
    if route == "trainer":
        attune.patch(trainer, backend, fast_sampling=False)  # It would draw other completions than stock.
    return trainer


def weights(trainer):
    whole = (getattr(it, "full_tensor", lambda it=it: it)() for it in trainer.model.parameters() if it.requires_grad)
    return torch.cat([it.detach().cpu().flatten() for it in whole])


def update(trainer, **options):
    before = weights(trainer)
    trainer.train(**options)
    return weights(trainer) - before
