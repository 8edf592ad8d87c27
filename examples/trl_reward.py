"""Train a reward model with TRL's RewardTrainer. Every field of RewardConfig is a flag.

python examples/trl_reward.py
"""

import torch
from datasets import Dataset
from inputs import PAIRS, load_tokenizer, read_rows, trainer_arguments
from transformers import AutoModelForSequenceClassification, set_seed
from trl import RewardConfig, RewardTrainer

from optimum import attune


def main() -> None:
    config, args = trainer_arguments(RewardConfig, PAIRS, output_dir="build/trl_reward")
    pairs = Dataset.from_list(read_rows(args.data, PAIRS))

    set_seed(config.seed)  # for the new head
    model = AutoModelForSequenceClassification.from_pretrained(args.model, num_labels=1, dtype=torch.float32)
    trainer = RewardTrainer(model, args=config, train_dataset=pairs, processing_class=load_tokenizer(args.model))
    attune.patch(trainer)
    trainer.train(config.resume_from_checkpoint)
    trainer.save_model()
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
