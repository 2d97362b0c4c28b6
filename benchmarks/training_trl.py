"""The fine-tuning benchmark's peer: one epoch of TRL's SFTTrainer, with the loss on the replies. It needs `trl`."""

import argparse
import json
from pathlib import Path

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM
from trl import SFTConfig, SFTTrainer

SIDES = {
    "trl-defaults": {},
    # Faster but larger, as activations are kept, and with a warm-up to seven times the default learning rate.
    "trl-tuned": {"gradient_checkpointing": False, "learning_rate": 1.4e-4, "warmup_steps": 0.1},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "data", "out"):
        parser.add_argument(name)
    parser.add_argument("side", choices=SIDES)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--precision", default="float32", choices=("float32", "bfloat16"))
    args = parser.parse_args()

    chats = (json.loads(line)["messages"] for line in Path(args.data).read_text(encoding="utf-8").splitlines())
    rows = Dataset.from_list([{"prompt": chat[:-1], "completion": chat[-1:]} for chat in chats])
    shared = {"per_device_train_batch_size": args.batch_size, "bf16": args.precision == "bfloat16", "use_cpu": True}
    quiet = {"save_strategy": "no", "logging_strategy": "no", "report_to": "none", "disable_tqdm": True}
    settings = SFTConfig(args.out, num_train_epochs=1, **shared, **quiet, **SIDES[args.side])
    trainer = SFTTrainer(
        AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32), settings, train_dataset=rows
    )
    steps = trainer.train().global_step
    trainer.save_model()
    print(json.dumps({"steps": steps}))


if __name__ == "__main__":
    main()
