"""TRL's trainers with their defaults on made-up words, run one optimizer step at a time.

It imports nothing of this project, since a peer that needs other versions of TRL runs it in a process of its own.
"""

import queue
import random
import tempfile
import threading
from typing import Any

import torch

BATCH, STEPS = 8, 64
COMPLETION = 128  # tokens, in GRPO
RANK = 16
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
_WORDS = 30_000


def tokenizer() -> Any:
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({"<pad>": 0, "</s>": 1} | {f"w{it}": it for it in range(2, _WORDS)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="</s>")


def dataset(kind: str, length: int) -> Any:
    """Texts have from an eighth of `length` to all of it, and a prompt or an answer half as much."""
    import datasets

    chooser = random.Random(0)

    def text(most: int) -> str:
        return "".join(f" w{it}" for it in chooser.choices(range(2, _WORDS), k=chooser.randint(most // 8, most - 1)))

    fields = {"text": length} if kind == "SFT" else dict.fromkeys(("prompt", "chosen", "rejected"), length // 2)
    fields = {"prompt": length // 2} if kind == "GRPO" else fields
    return datasets.Dataset.from_list(
        [{name: text(most) for name, most in fields.items()} for _ in range(BATCH * STEPS)]
    )


def parity(completion_ids: list[list[int]], **unused: Any) -> list[float]:
    return [sum(it % 2 for it in ids) / len(ids) for ids in completion_ids]


def trainer(kind: str, model: Any, length: int, lora: bool, settings: dict[str, Any], **others: Any) -> Any:
    import peft
    import trl

    quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "use_cpu": model.device.type == "cpu"}
    if kind == "GRPO":  # A step has 8 prompts with 8 completions each.
        settings = settings | {"gradient_accumulation_steps": 8, "max_completion_length": COMPLETION}
        others["reward_funcs"] = parity
    config = getattr(trl, f"{kind}Config")(
        tempfile.gettempdir(), per_device_train_batch_size=BATCH, max_steps=STEPS, **quiet, **settings
    )
    torch.manual_seed(0)
    adapters = peft.LoraConfig(r=RANK, target_modules=PROJECTIONS, task_type="CAUSAL_LM") if lora else None
    data = {"train_dataset": dataset(kind, length), "processing_class": tokenizer(), "peft_config": adapters}
    return getattr(trl, f"{kind}Trainer")(model, args=config, **data, **others)


class Steps:
    """Each call lets `train` go on, in its own thread, for one step. It returns the first step's gradient norms."""

    def __init__(self, trainer: Any) -> None:
        from transformers import PrinterCallback, TrainerCallback

        orders: queue.SimpleQueue[bool] = queue.SimpleQueue()
        answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.orders, self.answers = orders, answers

        class Turns(TrainerCallback):
            norm = None

            def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, model: Any, **unused: Any) -> None:
                if self.norm is None:  # A rival is checked by these.
                    self.norm = [it.grad.float().norm() for it in model.parameters() if it.grad is not None]

            def on_step_end(self, args: Any, state: Any, control: Any, **unused: Any) -> None:
                answers.put(self.norm)
                control.should_training_stop = not orders.get()

        def run() -> None:
            try:
                if orders.get():
                    trainer.train()
                answers.put(RuntimeError(f"there are only {STEPS} steps"))
            except Exception as error:
                answers.put(error)

        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(Turns())
        self.thread = threading.Thread(target=run, daemon=True)
        self.thread.start()

    def __call__(self) -> Any:
        self.orders.put(True)
        if isinstance(answer := self.answers.get(), Exception):
            raise answer
        return answer

    def __del__(self) -> None:
        self.orders.put(False)
        self.thread.join(10)
