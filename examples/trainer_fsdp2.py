"""Fine-tune a language model with Trainer, sharded by FSDP2. Every field of TrainingArguments is a flag.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 --master-port 29500 examples/trainer_fsdp2.py
"""

import torch
import torch.distributed as dist
from inputs import TEXTS, load_tokenizer, read_rows, trainer_arguments
from transformers import AutoModelForCausalLM, DataCollatorForSeq2Seq, Trainer, TrainingArguments

from optimum import attune

MAX_LENGTH = 512


def main() -> None:
    config, args = trainer_arguments(
        TrainingArguments,
        TEXTS,
        output_dir="build/trainer_fsdp2",
        fsdp=True if dist.is_torchelastic_launched() else None,
        fsdp_config={"version": 2},
    )
    texts = [row["text"] for row in read_rows(args.data, TEXTS)]
    tokenizer = load_tokenizer(args.model)
    tokens = tokenizer([text + tokenizer.eos_token for text in texts], truncation=True, max_length=MAX_LENGTH)

    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    trainer = Trainer(
        model,
        config,
        train_dataset=[{"input_ids": ids, "labels": ids} for ids in tokens.input_ids],
        data_collator=DataCollatorForSeq2Seq(tokenizer),  # pads the labels with -100
        processing_class=tokenizer,
    )
    attune.patch(trainer)
    if not trainer.is_fsdp_enabled:
        trainer.accelerator.print("Not sharding: accelerate uses FSDP2 only on GPUs, in processes that were launched.")
    trainer.train(config.resume_from_checkpoint)
    trainer.save_model()
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
