"""Tune a language model on preferences with TRL's DPOTrainer. Every field of DPOConfig is a flag.

python examples/trl_dpo.py
"""

import torch
from datasets import Dataset
from inputs import PAIRS, load_tokenizer, read_rows, trainer_arguments
from transformers import AutoModelForCausalLM
from trl import DPOConfig, DPOTrainer

from optimum import attune


def main() -> None:
    config, args = trainer_arguments(DPOConfig, PAIRS, output_dir="build/trl_dpo")
    pairs = Dataset.from_list(read_rows(args.data, PAIRS))

    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    trainer = DPOTrainer(model, args=config, train_dataset=pairs, processing_class=load_tokenizer(args.model))
    attune.patch(trainer)  # and the reference model, which the trainer has loaded
    trainer.train(config.resume_from_checkpoint)
    trainer.save_model()
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
