"""Fine-tune a language model with TRL's SFTTrainer. Every field of SFTConfig is a flag.

python examples/trl_sft.py --packing
"""

import torch
from datasets import Dataset
from inputs import TEXTS, load_tokenizer, read_rows, trainer_arguments
from transformers import AutoModelForCausalLM
from trl import SFTConfig, SFTTrainer

from optimum import attune


def main() -> None:
    config, args = trainer_arguments(SFTConfig, TEXTS, output_dir="build/trl_sft")
    texts = Dataset.from_list(read_rows(args.data, TEXTS))

    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    trainer = SFTTrainer(model, args=config, train_dataset=texts, processing_class=load_tokenizer(args.model))
    attune.patch(trainer)
    trainer.train(config.resume_from_checkpoint)
    trainer.save_model()
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
